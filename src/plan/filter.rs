//! A `WHERE` clause that can be judged exactly from the text values in the WAL.

use crate::pgoutput::Value;

/// Columns are positions in [`super::Projection::inputs`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Filter {
    All(Vec<Filter>),
    Any(Vec<Filter>),
    Not(Box<Filter>),
    IsNull(usize),
    /// The column's text is one of these.
    In(usize, Vec<String>),
}

/// SQL's three truth values, ordered so that `AND` is the least and `OR` the greatest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Truth {
    False,
    Null,
    True,
}

impl Filter {
    /// Whether the row passes, or `None` if that hangs on a value that the WAL left out.
    pub fn passes<'a>(&self, value: &impl Fn(usize) -> Value<'a>) -> Option<bool> {
        self.judge(value).map(|truth| truth == Truth::True)
    }

    fn judge<'a>(&self, value: &impl Fn(usize) -> Value<'a>) -> Option<Truth> {
        let truth = |holds| if holds { Truth::True } else { Truth::False };
        Some(match self {
            Self::All(parts) => parts.iter().try_fold(Truth::True, |all, part| Some(all.min(part.judge(value)?)))?,
            Self::Any(parts) => parts.iter().try_fold(Truth::False, |any, part| Some(any.max(part.judge(value)?)))?,
            Self::Not(inner) => match inner.judge(value)? {
                Truth::Null => Truth::Null,
                known => truth(known == Truth::False),
            },
            Self::IsNull(column) => truth(value(*column) == Value::Null),
            Self::In(column, texts) => match value(*column) {
                Value::Null => Truth::Null,
                Value::Unchanged => return None,
                Value::Text(text) => truth(texts.iter().any(|wanted| wanted.as_bytes() == text)),
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_three_valued_logic() {
        let row = [Value::Text(b"a"), Value::Null, Value::Unchanged];
        let passes = |filter: Filter| filter.passes(&|column| row[column]);
        let is_a = |column| Filter::In(column, vec!["a".into()]);
        let not = |filter| Filter::Not(Box::new(filter));
        assert_eq!(passes(is_a(0)), Some(true));
        assert_eq!(passes(not(is_a(0))), Some(false));
        assert_eq!((passes(is_a(1)), passes(not(is_a(1)))), (Some(false), Some(false)));
        assert_eq!(passes(Filter::Any(vec![is_a(1), is_a(0)])), Some(true));
        assert_eq!(passes(Filter::All(vec![is_a(0), is_a(1)])), Some(false));
        assert_eq!(passes(not(Filter::All(vec![is_a(1), not(is_a(0))]))), Some(true));
        assert_eq!((passes(is_a(2)), passes(not(Filter::IsNull(2)))), (None, Some(true)));
    }
}
