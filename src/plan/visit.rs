//! Walks a parse tree.

use std::ops::ControlFlow;

use sqlparser::ast::{Expr, Query, Select, TableFactor, Visit, Visitor};

/// Calls back for the expressions in a node that are outside its subqueries.
pub fn each_expr(node: &impl Visit, on_expr: impl FnMut(&Expr)) {
    _ = visit(node, &mut Shallow { depth: 0, size: 0, on_query: |_: &Query| Ok::<_, ()>(()), on_expr });
}

/// Calls back for the outermost queries in a node, and returns how many expressions it has at any depth.
pub fn each_subquery<E>(node: &impl Visit, on_query: impl FnMut(&Query) -> Result<(), E>) -> Result<usize, E> {
    let mut shallow = Shallow { depth: 0, size: 0, on_query, on_expr: |_: &Expr| () };
    visit(node, &mut shallow).break_value().map_or(Ok(shallow.size), Err)
}

struct Shallow<Q, X> {
    /// In queries.
    depth: usize,
    size: usize,
    on_query: Q,
    on_expr: X,
}

impl<E, Q: FnMut(&Query) -> Result<(), E>, X: FnMut(&Expr)> Visitor for Shallow<Q, X> {
    type Break = E;

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<E> {
        self.depth += 1;
        let walked = if self.depth == 1 { (self.on_query)(query) } else { Ok(()) };
        walked.map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }

    fn post_visit_query(&mut self, _: &Query) -> ControlFlow<E> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<E> {
        self.size += 1;
        if self.depth == 0 {
            (self.on_expr)(expr);
        }
        ControlFlow::Continue(())
    }
}

/// Use this and not `node.visit`: sqlparser's walk is compiled anew for each type of visitor, which takes minutes.
pub fn visit<V: Visitor>(node: &impl Visit, visitor: &mut V) -> ControlFlow<V::Break> {
    let mut keeper = Keeper { visitor, stopped: None };
    _ = node.visit(&mut Erased(&mut keeper));
    keeper.stopped.map_or(ControlFlow::Continue(()), ControlFlow::Break)
}

/// The one type that sqlparser's walk is compiled for.
struct Erased<'a>(&'a mut dyn Visitor<Break = ()>);

struct Keeper<'a, V: Visitor> {
    visitor: &'a mut V,
    stopped: Option<V::Break>,
}

macro_rules! forward {
    ($($method:ident: $node:ty),*) => {
        impl Visitor for Erased<'_> {
            type Break = ();
            $(fn $method(&mut self, node: &$node) -> ControlFlow<()> {
                self.0.$method(node)
            })*
        }

        impl<V: Visitor> Visitor for Keeper<'_, V> {
            type Break = ();
            $(fn $method(&mut self, node: &$node) -> ControlFlow<()> {
                self.visitor.$method(node).map_break(|reason| self.stopped = Some(reason))
            })*
        }
    };
}

forward!(
    pre_visit_query: Query, post_visit_query: Query, pre_visit_select: Select, post_visit_select: Select,
    pre_visit_table_factor: TableFactor, pre_visit_expr: Expr
);
