//! Walks a parse tree. sqlparser's own walk is compiled anew for each type of visitor, which takes minutes.

use std::ops::ControlFlow;

use sqlparser::ast::{Expr, Query, Select, TableFactor, Visit, Visitor};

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
