//! An encrypted table and a plaintext one with the same rows.

use std::sync::{Arc, Mutex};
use timecrypt::jiff::tz::TimeZone;
use timecrypt::*;
use timecrypt_testkit::{Store, User, text_rows};

pub type Row = (Timestamp, Vec<Value<'static>>);

pub fn at(text: &str) -> Timestamp {
    text.parse().unwrap()
}

fn literal(value: &Value) -> String {
    if value.is_null() { "NULL".into() } else { format!("'{}'", value.to_string().replace('\'', "''")) }
}

/// A query in a form that both tables can answer.
#[derive(Debug, Clone, Default)]
pub struct Question {
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
    pub only: Option<(&'static str, Vec<Value<'static>>)>,
    pub by: Vec<&'static str>,
    /// For `Buckets`, as an interval, and the time zone.
    pub every: Option<(&'static str, &'static str, &'static str)>,
    pub measures: Vec<(String, Statistic)>,
}

impl Question {
    pub fn of(field: &str, statistics: &[Statistic]) -> Self {
        Self {
            measures: statistics.iter().map(|&statistic| (field.to_owned(), statistic)).collect(),
            ..Self::default()
        }
    }

    pub fn selection(&self) -> Selection<'static> {
        let selection = self.from.into_iter().fold(Selection::all(), Selection::from);
        let selection = self.to.into_iter().fold(selection, Selection::to);
        self.only.iter().fold(selection, |selection, (tag, values)| selection.tag(tag, values.clone()))
    }

    pub fn query(&self) -> Query<'static> {
        let query = self.by.iter().fold(Query::new(self.selection()), |query, tag| query.by(tag));
        let query = self.measures.iter().fold(query, |query, (field, statistic)| query.measure(field, *statistic));
        let buckets = |(width, _, zone): (&str, &str, &str)| {
            width.parse::<Buckets>().unwrap().in_zone(TimeZone::get(zone).unwrap())
        };
        self.every.map(buckets).into_iter().fold(query, Query::every)
    }

    fn filter(&self) -> String {
        let mut conditions = vec!["true".to_owned()];
        conditions.extend(self.from.map(|from| format!("time >= '{from}'")));
        conditions.extend(self.to.map(|to| format!("time < '{to}'")));
        if let Some((tag, values)) = &self.only {
            let equal: Vec<_> =
                values.iter().map(|value| format!("{tag} IS NOT DISTINCT FROM {}", literal(value))).collect();
            conditions.push(format!("({})", equal.join(" OR ")));
        }
        conditions.join(" AND ")
    }
}

pub struct Twin {
    pub store: Store,
    pub table: Table,
    pub plain: postgres::Client,
    /// Without the time column; tags first.
    pub columns: Vec<Column>,
    /// Other identities, whose homes last as long as this.
    pub guests: Mutex<Vec<Arc<User>>>,
}

impl Twin {
    pub fn new(spec: TableSpec) -> Self {
        let store = Store::new();
        let mut plain = store.database.admin();
        plain.batch_execute("CREATE TEMP TABLE plain (time timestamptz)").unwrap();
        let table = store.owner.client().create_table(&spec).unwrap();
        let mut twin = Self { store, table, plain, columns: Vec::new(), guests: Mutex::default() };
        spec.columns[1..].iter().for_each(|column| twin.add_column(column));
        twin
    }

    pub fn add_column(&mut self, column: &Column) {
        self.table.add_columns(std::slice::from_ref(column)).unwrap();
        let collation = if column.kind == Kind::Text { "COLLATE \"C\"" } else { "" };
        self.plain
            .batch_execute(&format!("ALTER TABLE plain ADD {} {} {collation}", column.name, column.kind))
            .unwrap();
        self.columns.push(column.clone());
        self.columns.sort_by_key(|column| column.role != Role::Tag);
    }

    pub fn tags(&self) -> usize {
        self.columns.iter().filter(|column| column.role == Role::Tag).count()
    }

    pub fn spool(&self, rows: &[Row]) -> Spool {
        let mut spool = Spool::new(&self.columns).unwrap();
        for (time, values) in rows {
            let (tags, fields) = values.split_at(self.tags());
            spool.push(*time, tags, fields).unwrap();
        }
        spool
    }

    pub fn insert_plain(&mut self, rows: &[Row]) {
        let names: Vec<_> = self.columns.iter().map(|column| column.name.as_str()).collect();
        let tuple =
            |(time, values): &Row| format!("('{time}', {})", values.iter().map(literal).collect::<Vec<_>>().join(", "));
        let tuples: Vec<_> = rows.iter().map(tuple).collect();
        self.plain
            .batch_execute(&format!("INSERT INTO plain (time, {}) VALUES {}", names.join(", "), tuples.join(", ")))
            .unwrap();
    }

    pub fn write(&mut self, rows: &[Row]) {
        self.table.write(&mut self.spool(rows)).unwrap();
        self.insert_plain(rows);
    }

    /// Deletes what `Existing::Replace` would, and gives the number of rows.
    pub fn clear_plain(&mut self, rows: &[Row]) -> u64 {
        let mut deleted = 0;
        for (_, values) in rows {
            let tags = &values[..self.tags()];
            let times = || rows.iter().filter(|(_, other)| other.starts_with(tags)).map(|(time, _)| time);
            let same = self
                .columns
                .iter()
                .zip(tags)
                .map(|(tag, value)| format!(" AND {} IS NOT DISTINCT FROM {}", tag.name, literal(value)));
            let (first, last) = (times().min().unwrap(), times().max().unwrap());
            let sql =
                format!("DELETE FROM plain WHERE time BETWEEN '{first}' AND '{last}'{}", same.collect::<String>());
            deleted += self.plain.execute(&sql, &[]).unwrap();
        }
        deleted
    }

    fn kind(&self, name: &str) -> Kind {
        self.columns.iter().find(|column| column.name == name).map_or(Kind::Time, |column| column.kind)
    }

    /// SQL whose text equals that of a `Value`, except for floats.
    fn printed(expression: &str, kind: Kind) -> String {
        match kind {
            Kind::Time => format!("(extract(epoch FROM {expression}) * 1e6)::int8"),
            Kind::Boolean => format!("({expression})::text"),
            Kind::Float4 => format!("({expression})::float8"),
            _ => expression.to_owned(),
        }
    }

    fn agrees(value: &Value, text: &Option<String>, tolerance: f64) -> bool {
        match (value, text) {
            (_, None) | (Value::Null, _) => value.is_null() && text.is_none(),
            (Value::Float(x), Some(text)) => {
                let y: f64 = text.parse().unwrap();
                *x == y || (x.is_nan() && y.is_nan()) || (y.is_finite() && (x - y).abs() <= tolerance)
            }
            (Value::Time(time), Some(text)) => time.micros().to_string() == *text,
            (value, Some(text)) => value.to_string() == *text,
        }
    }

    /// A measure in SQL, and how far a float may be off.
    fn measure(&self, field: &str, statistic: Statistic) -> [String; 2] {
        let kind = self.kind(field);
        let x = if kind == Kind::Float4 { format!("{field}::float8") } else { field.to_owned() };
        let finite = format!("FILTER (WHERE abs({x}) < 'infinity')");
        match statistic {
            Statistic::Count => [format!("count({x})"), "0".into()],
            Statistic::Min | Statistic::Max if kind == Kind::Numeric => {
                [format!("trim_scale({statistic}({x}))"), "0".into()]
            }
            Statistic::Min | Statistic::Max => [Self::printed(&format!("{statistic}({x})"), kind), "0".into()],
            Statistic::Sum | Statistic::Avg => {
                [format!("{statistic}({x})"), format!("1e-9 * {statistic}(abs({x}::float8)) {finite}")]
            }
            _ => [format!("{statistic}({x})"), format!("1e-6 * {statistic}({x})::float8")],
        }
        .map(|sql| if kind.is_float() || !sql.starts_with("1e-") { sql } else { "0".into() })
    }

    /// Whether `answer` is what the plaintext table says, or else how it differs.
    pub fn compare(&mut self, question: &Question, answer: &Answer) -> Result<(), String> {
        let bucket = question.every.map(|(_, interval, zone)| {
            Self::printed(&format!("time_bucket('{interval}', time, '{zone}')"), Kind::Time)
        });
        let keys: Vec<_> = bucket.into_iter().chain(question.by.iter().map(|&tag| tag.to_owned())).collect();
        let measures = question.measures.iter().flat_map(|(field, statistic)| self.measure(field, *statistic));
        let select: Vec<_> = keys.iter().cloned().chain(measures).collect();
        let grouping =
            if keys.is_empty() { String::new() } else { format!("GROUP BY {0} ORDER BY {0}", keys.join(", ")) };
        let expected = text_rows(
            &mut self.plain,
            &format!("SELECT {} FROM plain WHERE {} {grouping}", select.join(", "), question.filter()),
        );
        if answer.rows.len() != expected.len() {
            return Err(format!("{} rows, not {}", answer.rows.len(), expected.len()));
        }
        for (row, expected) in answer.rows.iter().zip(&expected) {
            let (expected_keys, measures) = expected.split_at(keys.len());
            let keys = row.time.map(Value::Time).into_iter().chain(row.tags.iter().cloned());
            let values_agree = row.values.iter().zip(measures.chunks(2)).zip(&question.measures).all(
                |((value, pair), (_, statistic))| match (value, &pair[0]) {
                    (Value::Numeric(_), Some(text)) if matches!(statistic, Statistic::Min | Statistic::Max) => {
                        *value == Value::Numeric(text.into())
                    }
                    _ => Self::agrees(value, &pair[0], pair[1].as_ref().map_or(0.0, |text| text.parse().unwrap())),
                },
            );
            if !values_agree || !keys.zip(expected_keys).all(|(value, text)| Self::agrees(&value, text, 0.0)) {
                return Err(format!("{row:?}\n  is not {expected:?}"));
            }
        }
        Ok(())
    }

    pub fn check_on(&mut self, table: &Table, question: &Question) -> Answer {
        let answer = table.query(&question.query()).unwrap_or_else(|error| panic!("{question:?}: {error}"));
        self.compare(question, &answer).unwrap_or_else(|difference| panic!("{question:?}:\n{difference}"));
        answer
    }

    pub fn check(&mut self, question: &Question) -> Answer {
        self.check_on(&self.table.clone(), question)
    }

    pub fn scan(&self, table: &Table, selection: &Selection, order: Order) -> Result<Vec<Row>> {
        let (tags, fields) = self.columns.split_at(self.tags());
        let names: Vec<_> = fields.iter().map(|field| field.name.as_str()).collect();
        let (mut scan, mut rows) = (table.scan(selection, &names, order)?, Vec::new());
        while let Some(row) = scan.next_row()? {
            let tags = tags.iter().map(|tag| row.stream().tag(&tag.name).clone());
            rows.push((row.time(), tags.chain((0..names.len()).map(|index| row.field(index).into_owned())).collect()));
        }
        Ok(rows)
    }

    /// Whether `rows` are those of the plaintext table, digit for digit.
    pub fn compare_rows(&mut self, question: &Question, order: Order, rows: &[Row]) -> Result<(), String> {
        let is_ordered = match order {
            Order::Ascending => rows.is_sorted_by_key(|row| row.0),
            Order::Descending => rows.iter().rev().is_sorted_by_key(|row| row.0),
            _ => true,
        };
        let mut source = format!("(SELECT * FROM plain WHERE {}) AS selected", question.filter());
        if order == Order::Latest {
            let tags: Vec<_> =
                self.columns[..self.tags()].iter().map(|tag| tag.name.as_str()).chain(["true"]).collect();
            source = format!(
                "(SELECT *, rank() OVER (PARTITION BY {} ORDER BY time DESC) FROM {source}) AS ranked WHERE rank = 1",
                tags.join(", ")
            );
        }
        let select: Vec<_> = self.columns.iter().map(|column| Self::printed(&column.name, column.kind)).collect();
        let mut expected = text_rows(
            &mut self.plain,
            &format!("SELECT {}, {} FROM {source}", Self::printed("time", Kind::Time), select.join(", ")),
        );
        for row in &mut expected {
            let floats = row[1..].iter_mut().zip(&self.columns).filter(|(_, column)| column.kind.is_float());
            floats
                .for_each(|(cell, _)| *cell = cell.take().map(|text| Value::Float(text.parse().unwrap()).to_string()));
        }
        let print = |(time, values): &Row| -> Vec<_> {
            let values = values.iter().map(|value| (!value.is_null()).then(|| value.to_string()));
            [Some(time.micros().to_string())].into_iter().chain(values).collect()
        };
        let mut actual: Vec<_> = rows.iter().map(print).collect();
        actual.sort();
        expected.sort();
        match actual.iter().zip(&expected).find(|(a, b)| a != b) {
            None if is_ordered && actual.len() == expected.len() => Ok(()),
            difference => {
                Err(format!("{} rows for {}, ordered: {is_ordered}, {difference:?}", actual.len(), expected.len()))
            }
        }
    }

    pub fn check_scan(&mut self, table: &Table, question: &Question, order: Order) {
        let rows = self
            .scan(table, &question.selection(), order)
            .unwrap_or_else(|error| panic!("{question:?} {order:?}: {error}"));
        self.compare_rows(question, order, &rows)
            .unwrap_or_else(|difference| panic!("{question:?} {order:?}: {difference}"));
    }

    /// One value from plain SQL on the store, with `$` for the table's schema.
    pub fn store_says(&mut self, sql: &str) -> String {
        timecrypt_testkit::text(&mut self.plain, &sql.replace('$', &format!("tc_{}", self.table.name())))
    }
}
