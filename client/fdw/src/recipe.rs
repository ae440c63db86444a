//! What a plan tells the executor. A recipe holds no keys, no streams and no values: the executor
//! finds them when the plan runs. An `expression` is an index into the plan's `custom_exprs`.

use crate::pg::{self, List, Memory, Node};
use crate::toolkit::Summary;
use pgrx::pg_sys::{self, AttrNumber, Oid};
use serde::{Deserialize, Serialize};

/// The strategies of a B-tree operator.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operator {
    Less,
    LessOrEqual,
    Equal,
    GreaterOrEqual,
    Greater,
}

impl Operator {
    /// By strategy number, from 1.
    pub const ALL: [Self; 5] = [Self::Less, Self::LessOrEqual, Self::Equal, Self::GreaterOrEqual, Self::Greater];

    pub fn symbol(self) -> &'static str {
        ["<", "<=", "=", ">=", ">"][self as usize]
    }
}

/// `column operator expression`.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Comparison {
    pub column: AttrNumber,
    pub operator: Operator,
    pub expression: usize,
    /// The function that orders a value of the column against one of the expression.
    pub function: Oid,
    /// Whether the order depends on a time zone, as that of a `timestamp` against a `timestamptz` does.
    pub is_zoned: bool,
    /// If a bucket of the time is compared: the bucket's expression, with a `CaseTestExpr` for
    /// the time. PostgreSQL checks such a condition again.
    pub bucket: Option<usize>,
}

/// `tag = expression`, or `tag = ANY (expression)`.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Listed {
    pub tag: AttrNumber,
    pub expression: usize,
    pub is_array: bool,
    /// The whole condition.
    pub filter: usize,
}

/// Which rows a scan returns.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rows {
    All,
    Ascending,
    Descending,
    /// Each stream's rows at its latest or earliest time, which is all that the query can use.
    Latest,
    Earliest,
}

/// How a bucket's length and start follow from its function's arguments.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Bucket {
    /// The whole GROUP BY expression, with a `CaseTestExpr` for the time.
    pub label: usize,
    /// An interval, a number of seconds, or a unit's name. Without one, a day.
    pub width: Option<usize>,
    pub origin: Option<usize>,
    pub offset: Option<usize>,
    pub zone: Option<usize>,
    pub in_session_zone: bool,
}

/// A statistic of a column. The statistic and its condition are as the library writes them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Measure {
    pub of: AttrNumber,
    pub statistic: String,
    pub condition: Option<String>,
}

/// What one attribute of an aggregate's scan tuple holds.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Output {
    Bucket(Bucket),
    Tag(AttrNumber),
    Statistic(Measure),
    /// A course, as one of Toolkit's aggregates gives it.
    Summary(Measure, Summary),
    Histogram {
        of: AttrNumber,
        edges: usize,
    },
    /// A column that is NULL in the result, such as a tag that only a filter uses.
    Spare(AttrNumber),
}

/// The only rows that `ORDER BY field LIMIT count` can use. PostgreSQL sorts them.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Top {
    pub field: AttrNumber,
    pub count: usize,
    pub is_highest: bool,
    pub nulls_first: bool,
}

/// Whether a scan's rows can be fetched again by their `ctid`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Numbered {
    No,
    /// With the columns that it gives, for a join that is checked again.
    Partly,
    /// To be changed or locked.
    Whole,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Work {
    Scan {
        columns: Vec<AttrNumber>,
        numbered: Numbered,
        rows: Rows,
        /// Comparisons that skip rows early. PostgreSQL checks them again.
        prefilters: Vec<Comparison>,
        top: Option<Top>,
        /// Why the query's aggregates were not pushed down.
        refusal: Option<String>,
    },
    Aggregate {
        outputs: Vec<Output>,
        /// With GROUP BY, a group exists only if this count is not 0 in it.
        required: Option<Measure>,
        /// The query uses at most this many buckets, from the latest back.
        latest: Option<usize>,
    },
    /// Deletes all that the bounds and the filters on tags select.
    Delete {
        /// Whether the deleted rows are the ones that the statement reports.
        is_counted: bool,
        /// What to do in its place if the range is shorter than a window.
        scan: Box<Work>,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Recipe {
    pub relation: Oid,
    /// Whose mapping to use, if not the current user's.
    pub user: Option<Oid>,
    pub bounds: Vec<Comparison>,
    /// Conditions on tags alone, and the tags that they use.
    pub tag_filters: Vec<usize>,
    pub filter_tags: Vec<AttrNumber>,
    /// The tag filters that may fail or be seen to run, and so must be tried only on streams with rows.
    pub fallible: Vec<usize>,
    /// The tag filters that name their streams, so that no other is tried.
    pub listed: Vec<Listed>,
    pub work: Work,
}

impl Recipe {
    /// The plan's `custom_private`.
    pub fn to_list<'a>(&self, memory: Memory<'a>) -> List<'a> {
        let text = serde_json::to_string(self).unwrap_or_else(|_| unreachable!("a recipe has only numbers and text"));
        List::of(memory, [pg::string(memory, &text).node()])
    }

    pub fn from_list(list: List<'_>) -> Self {
        let text = list.get(0).and_then(Node::cast::<pg_sys::String>).map(|text| text.sval()).unwrap_or_default();
        serde_json::from_str(&text).unwrap_or_else(|_| unreachable!("only `to_list` writes a recipe"))
    }
}
