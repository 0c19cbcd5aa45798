//! Makes a [`Term`] of an expression. Only the forms that are listed here are understood, and the rest is opaque.

use postgres_protocol::escape::escape_literal;
use postgres_types::Type as BuiltIn;
use sqlparser::ast::{
    BinaryOperator, CaseWhen, DataType, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, InTarget,
    TypedString, UnaryOperator, Value,
};

use super::catalog::Class;
use super::scope::Scope;
use super::syntax::{ident, is_bare_function, path};
use super::term::{Form, Operation, Term};
use super::{calls, guard};

const MAX_DEPTH: usize = 20;
/// They look like functions, but the catalog does not list them.
const CHOOSERS: [&str; 4] = ["coalesce", "greatest", "least", "nullif"];
const TEXT_FUNCTIONS: [&str; 9] =
    ["btrim", "concat", "concat_ws", "format", "initcap", "lower", "md5", "to_char", "upper"];
/// They take any value of their types.
const SAFE_FUNCTIONS: [&str; 10] =
    ["btrim", "concat", "concat_ws", "initcap", "left", "length", "lower", "md5", "right", "upper"];
/// The units of `date_trunc`, each with its length.
const UNITS: [(&str, &str); 8] = [
    ("second", "1 second"),
    ("minute", "1 minute"),
    ("hour", "1 hour"),
    ("day", "1 day"),
    ("week", "7 days"),
    ("month", "31 days"),
    ("quarter", "92 days"),
    ("year", "366 days"),
];
const PATTERNS: [(&str, &str); 3] = [("YYYY-MM-DD", "1 day"), ("YYYY-MM", "31 days"), ("YYYY", "366 days")];
const WHOLE_FIELDS: [&str; 11] =
    ["year", "isoyear", "quarter", "month", "week", "day", "dow", "isodow", "doy", "hour", "minute"];

/// An operation before its arguments are checked. `{}` in `sql` stands for each of them.
struct Call {
    sql: String,
    arguments: Vec<Term>,
    /// Making one of its arguments NULL makes it NULL, or leaves it as it is.
    is_strict: bool,
    /// An overflow does not count, or all arithmetic would.
    may_fail: bool,
    operation: Operation,
    class: Option<Class>,
}

impl Call {
    fn strict(sql: impl Into<String>, arguments: Vec<Term>, class: Option<Class>) -> Self {
        Self { sql: sql.into(), arguments, is_strict: true, may_fail: false, operation: Operation::Other, class }
    }

    fn lenient(sql: impl Into<String>, arguments: Vec<Term>, class: Option<Class>) -> Self {
        Self { is_strict: false, ..Self::strict(sql, arguments, class) }
    }

    fn into_term(self) -> Option<Term> {
        let is_usable = |argument: &Term| {
            argument.class != Some(Class::Unknown)
                // It would make a value of the NULL that stands for no row.
                && (self.is_strict || !argument.is_null_extended)
                && (!argument.is_blurred || keeps_groups(argument, self.class))
        };
        let pieces: Vec<_> = self.sql.split("{}").map(str::to_owned).collect();
        (self.arguments.iter().all(is_usable) && pieces.len() == self.arguments.len() + 1)
            .then(|| Term::computed(self.operation, pieces, self.arguments, self.class))
            .map(|term| Term { may_fail: term.may_fail || self.may_fail, ..term })
    }
}

/// Whether an operation that gives `class` has one result for all the equal values of `argument` that form a group.
/// `1.0` and `1.00` are equal, and their texts are not.
pub fn keeps_groups(argument: &Term, class: Option<Class>) -> bool {
    argument.is_bytewise || class == Some(Class::Integer) && argument.class == Some(Class::Numeric)
}

impl Scope<'_> {
    pub fn term(&self, expr: &Expr) -> Term {
        self.understand(expr, 0).unwrap_or_else(Term::unknown)
    }

    fn understand(&self, expr: &Expr, depth: usize) -> Option<Term> {
        let term = |expr: &Expr| self.understand(expr, depth + 1).filter(|term| !term.is_opaque());
        // Equal values agree on these tests, however they are written.
        let truth = |sql: &str, expr| {
            Some(Call::lenient(sql, vec![Term { is_blurred: false, ..term(expr)? }], Some(Class::Boolean)))
        };
        let call = match expr {
            _ if depth > MAX_DEPTH => return None,
            Expr::Nested(inner) => return self.understand(inner, depth + 1),
            Expr::Identifier(name) if !is_bare_function(name) => return self.column(None, &ident(name)),
            Expr::CompoundIdentifier(parts) => {
                return match &parts[..] {
                    [table, name] => self.column(Some(&ident(table)), &ident(name)),
                    // The schema could tell two relations of one name apart, so only a local match is safe.
                    [_, table, name] if self.outer.is_none() => self.column(Some(&ident(table)), &ident(name)),
                    _ => None,
                };
            }
            Expr::Value(constant) => return literal(&constant.value),
            // The domain would hand its collation on to all that is made of the value.
            Expr::Cast { data_type: DataType::Custom(..), .. }
            | Expr::TypedString(TypedString { data_type: DataType::Custom(..), .. })
                if self.catalog.has_loose_domain =>
            {
                return None;
            }
            Expr::TypedString(typed) => return cast(literal(&typed.value.value)?, &typed.data_type),
            Expr::Interval(interval) if matches!(*interval.value, Expr::Value(_)) => {
                let sql = expr.to_string();
                return (!sql.contains('\\')).then(|| Term::constant(format!("({sql})"), None, None));
            }
            Expr::Cast { expr, data_type, .. } => return cast(term(expr)?, data_type),
            Expr::BinaryOp { left, op, right } => operator(term(left)?, op, term(right)?)?,
            Expr::UnaryOp { op: op @ (UnaryOperator::Minus | UnaryOperator::Not), expr } => {
                let operand = term(expr)?;
                let class = operand.class.filter(|class| matches!(class, Class::Integer | Class::Boolean));
                Call::strict(format!("{op} {{}}"), vec![operand], class)
            }
            Expr::IsNull(operand) => truth("{} IS NULL", operand)?,
            Expr::IsNotNull(operand) => truth("{} IS NOT NULL", operand)?,
            Expr::IsTrue(operand) => truth("{} IS TRUE", operand)?,
            Expr::IsFalse(operand) => truth("{} IS FALSE", operand)?,
            Expr::In { expr, target: InTarget::List(values), negated, .. } => {
                let sql = format!("{{}} {}IN ({})", if *negated { "NOT " } else { "" }, places(values.len()));
                let arguments = [&**expr].into_iter().chain(values).map(term).collect::<Option<_>>()?;
                Call::lenient(sql, arguments, Some(Class::Boolean))
            }
            Expr::Like { negated, any: false, expr: text, pattern, escape_char: None }
            | Expr::ILike { negated, any: false, expr: text, pattern, escape_char: None } => {
                let like = if matches!(expr, Expr::Like { .. }) { "LIKE" } else { "ILIKE" };
                let sql = format!("{{}} {}{like} {{}}", if *negated { "NOT " } else { "" });
                Call::strict(sql, vec![term(text)?, term(pattern)?], Some(Class::Boolean))
            }
            Expr::Trim { trim_where: None, trim_what: None, expr, trim_characters: None } => {
                let text = term(expr).filter(|text| text.class == Some(Class::Text))?;
                Call::strict("trim({})", vec![text], Some(Class::Text))
            }
            Expr::AtTimeZone { timestamp, time_zone } => {
                let call = Call::strict("{} AT TIME ZONE {}", vec![term(timestamp)?, term(time_zone)?], None);
                Call { operation: Operation::ChangeZone, may_fail: call.arguments[1].text().is_none(), ..call }
            }
            Expr::Extract { field, expr, .. } => {
                let field = field.to_string().to_lowercase();
                let field = WHOLE_FIELDS.into_iter().find(|known| *known == field.trim_matches('\''))?;
                let call = Call::strict(format!("extract({field} FROM {{}})"), vec![term(expr)?], Some(Class::Numeric));
                return Some(Term { is_bytewise: true, ..call.into_term()? });
            }
            Expr::Substring { expr, substring_from: Some(from), substring_for, .. } => {
                let arguments = [expr, from].into_iter().chain(substring_for).map(|argument| term(argument));
                let arguments: Vec<_> = arguments.collect::<Option<_>>()?;
                let class = arguments[0].class.filter(|class| *class == Class::Text);
                let sql = format!("pg_catalog.substring({})", places(arguments.len()));
                Call { may_fail: true, ..Call::strict(sql, arguments, class) }
            }
            Expr::Case { operand, conditions, else_result, .. } => {
                let subject = if operand.is_some() { " {}" } else { "" };
                let otherwise = if else_result.is_some() { " ELSE {}" } else { "" };
                let sql = format!("CASE{subject}{}{otherwise} END", " WHEN {} THEN {}".repeat(conditions.len()));
                let arms = conditions.iter().flat_map(|CaseWhen { condition, result }| [condition, result]);
                let arguments = operand.as_deref().into_iter().chain(arms).chain(else_result.as_deref());
                let arguments: Vec<_> = arguments.map(term).collect::<Option<_>>()?;
                // No later arm can take over where a NULL has made an earlier one fail.
                let has_one_test = conditions.len() == 1
                    || operand.is_some()
                        && !arguments[0].columns().is_empty()
                        && arguments[1..].iter().step_by(2).all(|value| !value.is_null_extended);
                Call { is_strict: has_one_test && else_result.is_none(), ..Call::lenient(sql, arguments, None) }
            }
            Expr::Function(function) => {
                let arguments = plain_arguments(function)?.into_iter().map(term).collect::<Option<Vec<_>>>()?;
                let name = path(&function.name);
                if name == ["coalesce"]
                    && let Some(merged) = self.merged(&arguments)
                {
                    return Some(merged);
                }
                self.function(function, &name, arguments)?
            }
            _ => return None,
        };
        call.into_term()
    }

    fn function(&self, function: &Function, name: &[String], arguments: Vec<Term>) -> Option<Call> {
        let sql = format!("{}({})", function.name, places(arguments.len()));
        let routines = calls::named(name, arguments.len(), self.catalog);
        if let ([name], []) = (name, &routines[..]) {
            let class = arguments.first()?.class.filter(|&class| arguments.iter().all(|it| it.class == Some(class)));
            return CHOOSERS.contains(&name.as_str()).then(|| Call::lenient(sql, arguments, class));
        } else if routines.is_empty()
            || self.catalog.has_loose_domain && !routines.iter().all(|routine| routine.built_in)
            || !routines.iter().all(|it| it.is_scalar && guard::is_settled(it, Some(arguments.len())))
        {
            return None;
        }
        let name = name.last().filter(|_| routines.iter().all(|routine| routine.built_in)).map_or("", String::as_str);
        let text = |position: usize| arguments.get(position).and_then(Term::text).unwrap_or_default();
        let unit = UNITS.iter().find(|(unit, _)| text(0).eq_ignore_ascii_case(unit));
        let pattern = PATTERNS.iter().find(|(pattern, _)| text(1) == *pattern);
        let (operation, class) = match (name, unit, pattern) {
            ("date_trunc", Some((_, length)), _) => (Operation::Truncate(length), None),
            ("to_char", _, Some((pattern, length))) => (Operation::Format(pattern, length), Some(Class::Text)),
            ("date", ..) => (Operation::Truncate("1 day"), Some(Class::Time(BuiltIn::DATE.oid()))),
            // `lower` also gives a range's bound.
            ("lower" | "upper", ..) if arguments.iter().any(|it| it.class != Some(Class::Text)) => {
                (Operation::Other, None)
            }
            _ => (Operation::Other, TEXT_FUNCTIONS.contains(&name).then_some(Class::Text)),
        };
        let class = match (&operation, arguments.get(1).and_then(|time| time.class)) {
            (Operation::Truncate(_), Some(Class::Time(oid)))
                if oid == BuiltIn::TIMESTAMP.oid() && arguments.len() == 2 =>
            {
                Some(Class::Time(oid))
            }
            (Operation::Truncate(_), Some(Class::Time(_))) => Some(Class::Time(BuiltIn::TIMESTAMPTZ.oid())),
            _ => class,
        };
        let is_strict = routines.iter().all(|routine| routine.is_strict);
        let is_on_times = operation != Operation::Other && arguments.iter().all(Term::is_made_of_times);
        let may_fail = !is_on_times && !SAFE_FUNCTIONS.contains(&name);
        Some(Call { sql, arguments, is_strict, may_fail, operation, class })
    }
}

/// The arguments of a call that has nothing but those: no window, filter, order or names.
pub fn plain_arguments(function: &Function) -> Option<Vec<&Expr>> {
    let FunctionArguments::List(list) = &function.args else { return None };
    let is_plain = function.over.is_none()
        && function.filter.is_none()
        && function.within_group.is_empty()
        && list.clauses.is_empty()
        && list.duplicate_treatment.is_none();
    let arguments = list.args.iter().map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr),
        _ => None,
    });
    arguments.collect::<Option<_>>().filter(|_| is_plain)
}

fn places(count: usize) -> String {
    vec!["{}"; count].join(", ")
}

/// A string has no type until its place gives it one.
fn literal(value: &Value) -> Option<Term> {
    Some(match value {
        Value::SingleQuotedString(text) => Term::constant(escape_literal(text), Some(text.clone()), None),
        Value::Number(digits, false) => {
            Term::constant(digits.clone(), None, digits.parse::<i64>().ok().map(|_| Class::Integer))
        }
        Value::Boolean(truth) => Term::constant(truth.to_string(), None, Some(Class::Boolean)),
        Value::Null => Term::constant("NULL".into(), None, None),
        _ => return None,
    })
}

pub fn cast(mut term: Term, target: &DataType) -> Option<Term> {
    let name = target.to_string();
    let time = match name.to_lowercase().as_str() {
        "date" => Some((Operation::Truncate("1 day"), BuiltIn::DATE)),
        "timestamp" | "timestamp without time zone" => Some((Operation::ToTimestamp, BuiltIn::TIMESTAMP)),
        "timestamptz" | "timestamp with time zone" => Some((Operation::ToTimestamp, BuiltIn::TIMESTAMPTZ)),
        _ => None,
    };
    let class = Class::of_cast(target).or(time.as_ref().map(|(_, kind)| Class::Time(kind.oid())));
    match (&mut term.form, term.class, class) {
        (Form::Column(column), Some(Class::Text | Class::Integer | Class::Uuid | Class::Enum(_)), Some(Class::Text))
        // A view's definition spells out the cast in a comparison of an integer with a numeric.
        | (Form::Column(column), Some(Class::Integer), Some(Class::Integer | Class::Numeric)) => {
            column.casts += &format!("::{name}");
            term.class = class.filter(|class| *class == Class::Text).or(term.class);
            Some(term)
        }
        (Form::Constant(sql, text), ..) => {
            *sql = format!("CAST({sql} AS {name})");
            text.take_if(|_| class != Some(Class::Text));
            Some(Term { class, ..term })
        }
        _ => {
            let may_fail = class != Some(Class::Text) && !(time.is_some() && term.is_made_of_times());
            let call = Call::strict(format!("CAST({{}} AS {name})"), vec![term], class);
            Call { operation: time.map_or(Operation::Other, |(operation, _)| operation), may_fail, ..call }.into_term()
        }
    }
}

fn operator(left: Term, op: &BinaryOperator, right: Term) -> Option<Call> {
    use BinaryOperator as Op;
    let is_integer = |term: &Term| term.computes_as() == Some(Class::Integer);
    let is_text = |term: &Term| term.class == Some(Class::Text) || term.text().is_some();
    // `||` also joins arrays, where NULL counts as empty, and JSON.
    let joins_text = [&left, &right].iter().all(|it| it.text().is_some() || it.class.is_some_and(Class::is_bytewise))
        && (is_text(&left) || is_text(&right));
    let (is_strict, class) = match op {
        Op::Plus | Op::Minus | Op::Multiply | Op::Divide | Op::Modulo => {
            (true, (is_integer(&left) && is_integer(&right)).then_some(Class::Integer))
        }
        Op::StringConcat => (joins_text, joins_text.then_some(Class::Text)),
        Op::LongArrow | Op::HashLongArrow => (true, Some(Class::Text)),
        Op::Arrow | Op::HashArrow => (true, None),
        Op::Eq | Op::NotEq | Op::Lt | Op::LtEq | Op::Gt | Op::GtEq => (true, Some(Class::Boolean)),
        Op::PGRegexMatch
        | Op::PGRegexIMatch
        | Op::PGRegexNotMatch
        | Op::PGRegexNotIMatch
        | Op::PGLikeMatch
        | Op::PGILikeMatch => (true, Some(Class::Boolean)),
        Op::And | Op::Or => (false, Some(Class::Boolean)),
        _ => return None,
    };
    let operation = if *op == Op::StringConcat && joins_text { Operation::Concatenate } else { Operation::Other };
    let may_fail = matches!(op, Op::Divide | Op::Modulo) && !right.columns().is_empty();
    Some(Call { sql: format!("{{}} {op} {{}}"), arguments: vec![left, right], is_strict, may_fail, operation, class })
}

impl Class {
    /// The class of a cast's target, for types that can neither cut nor round a value of that class.
    pub fn of_cast(target: &DataType) -> Option<Self> {
        match target.to_string().to_lowercase().as_str() {
            "text" | "varchar" | "character varying" => Some(Self::Text),
            "int" | "integer" | "int4" | "bigint" | "int8" => Some(Self::Integer),
            "numeric" => Some(Self::Numeric),
            "uuid" => Some(Self::Uuid),
            _ => None,
        }
    }
}
