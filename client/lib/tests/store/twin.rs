//! An encrypted table and a plaintext one with the same rows.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use timecrypt::jiff::tz::TimeZone;
use timecrypt::*;
use timecrypt_testkit::{Store, User, text_rows};

pub type Row = (Timestamp, Vec<Value<'static>>);

/// The quantiles at which a histogram is checked.
const FRACTIONS: [f64; 5] = [0.0, 0.25, 0.5, 0.99, 1.0];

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
    /// Measures with a condition, which is also SQL. They follow the others.
    pub filtered: Vec<(String, Statistic, &'static str)>,
    pub histograms: Vec<(String, Bins)>,
    /// Times that the plaintext table leaves out.
    pub except: Vec<Range<Timestamp>>,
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
        let query = self.filtered.iter().fold(query, |query, (field, statistic, condition)| {
            query.measure_where(field, *statistic, condition.parse().unwrap())
        });
        let query =
            self.histograms.iter().fold(query, |query, (field, bins)| query.histogram(field, Some(bins.clone())));
        let buckets = |(width, _, zone): (&str, &str, &str)| {
            width.parse::<Buckets>().unwrap().in_zone(TimeZone::get(zone).unwrap())
        };
        self.every.map(buckets).into_iter().fold(query, Query::every)
    }

    /// What an answer with these notes says that it is about.
    pub fn noted(&self, notes: &[Note]) -> Self {
        let mut noted = self.clone();
        for note in notes {
            match note {
                Note::Decayed(ranges) => noted.except.extend(ranges.iter().map(|decayed| decayed.times.clone())),
                Note::Undeclared(times) => noted.except.extend(times.iter().cloned()),
                Note::Snapped(border) if self.to.is_some_and(|to| to < *border) => noted.to = Some(*border),
                Note::Snapped(border) => noted.from = Some(*border),
                _ => {}
            }
        }
        noted
    }

    pub fn filter(&self) -> String {
        let mut conditions = vec!["true".to_owned()];
        conditions
            .extend(self.except.iter().map(|times| format!("(time < '{}' OR time >= '{}')", times.start, times.end)));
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
    /// The one that made the table.
    pub client: Client,
    pub table: Table,
    pub plain: postgres::Client,
    /// Without the time column; tags first.
    pub columns: Vec<Column>,
    /// Other identities, whose homes last as long as this.
    pub guests: Mutex<Vec<Arc<User>>>,
}

impl Twin {
    pub fn new(spec: TableSpec) -> Self {
        Self::within(Store::new(), spec)
    }

    pub fn within(store: Store, spec: TableSpec) -> Self {
        let mut plain = store.database.admin();
        plain.batch_execute("CREATE TEMP TABLE plain (time timestamptz)").unwrap();
        let client = store.owner.client();
        let table = client.create_table(&spec).unwrap();
        let mut twin = Self { store, client, table, plain, columns: Vec::new(), guests: Mutex::default() };
        spec.columns[1..].iter().for_each(|column| twin.add_column(column));
        twin
    }

    /// For a test of what a read takes, or of what a reader notices.
    pub fn without_cache(self) -> Self {
        self.client.set_cache_size(0);
        self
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
    fn measure(&self, field: &str, statistic: Statistic, condition: &str) -> [String; 2] {
        let kind = self.kind(field);
        let x = if kind == Kind::Float4 { format!("{field}::float8") } else { field.to_owned() };
        let of = |function: &str, x: &str| format!("{function}({x}) FILTER (WHERE {condition})");
        let own = of(statistic.name(), &x);
        let [value, tolerance] = match statistic {
            Statistic::Slope | Statistic::Intercept | Statistic::R2 => return Self::trend(&x, statistic),
            Statistic::First | Statistic::Last => {
                let order = if statistic == Statistic::First { "ASC" } else { "DESC" };
                let point = format!("{} || ' ' || {}", Self::printed("time", Kind::Time), Self::printed(&x, kind));
                [of("string_agg", &format!("{point}, '|' ORDER BY time {order}")), "0".into()]
            }
            Statistic::Count => [own, "0".into()],
            Statistic::Min | Statistic::Max => [Self::printed(&own, kind), "0".into()],
            Statistic::Sum | Statistic::Avg => {
                [own, format!("1e-9 * {statistic}(abs({x})) FILTER (WHERE abs({x}) < 'infinity' AND {condition})")]
            }
            _ => [own.clone(), format!("1e-6 * {own}")],
        };
        [value, if kind.is_float() { tolerance } else { "0".into() }]
    }

    /// PostgreSQL's regression is in floats. So time counts from the group's first row here, and
    /// equal times or values, of which it would make a line of rounding errors, are told apart.
    fn trend(x: &str, statistic: Statistic) -> [String; 2] {
        let of = |function: &str| format!("regr_{function}({x}, elapsed)");
        let (slope, start) = (of("slope"), "extract(epoch FROM min(time))");
        let steepest = format!("sqrt({} / nullif({}, 0))", of("syy"), of("sxx"));
        let (value, if_level, scale) = match statistic {
            Statistic::Slope => (slope, "0".to_owned(), format!("1e-6 * {steepest}")),
            Statistic::R2 => (of("r2"), "1".to_owned(), "1e-6".to_owned()),
            _ => (
                format!("{} - {slope} * {start}", of("intercept")),
                format!("min({x})::float8"),
                format!("1e-6 * ({steepest} * (abs({start}) + max(elapsed)) + abs({}))", of("avgy")),
            ),
        };
        let value = format!(
            "CASE WHEN count(DISTINCT time) FILTER (WHERE {x} IS NOT NULL) < 2 THEN NULL \
             WHEN min({x}) = max({x}) AND abs(min({x})::float8) < 'infinity' THEN {if_level} ELSE {value} END"
        );
        [value, scale]
    }

    fn has_measure(value: &Value, statistic: Statistic, [text, tolerance]: &[Option<String>; 2]) -> bool {
        let is_point = |text: &str| match value {
            Value::Numeric(_) => *value == Value::Numeric(text.into()),
            _ => Self::agrees(value, &Some(text.to_owned()), 0.0),
        };
        match (statistic, text) {
            (Statistic::Min | Statistic::Max, Some(text)) => is_point(text),
            // Any of the rows with that time will do.
            (Statistic::First | Statistic::Last, Some(text)) => {
                let points: Vec<_> = text.split('|').map(|point| point.split_once(' ').unwrap()).collect();
                points.iter().any(|(time, text)| *time == points[0].0 && is_point(text))
            }
            _ => Self::agrees(value, text, tolerance.as_ref().map_or(0.0, |text| text.parse().unwrap())),
        }
    }

    /// Each value's bin, and the exact quantiles.
    fn histogram(field: &str, bins: &Bins) -> [String; 2] {
        let edges = bins.edges();
        [
            format!("string_agg(width_bucket({field}::float8, ARRAY{edges:?}::float8[])::text, ' ')"),
            format!("array_to_string(percentile_cont(ARRAY{FRACTIONS:?}) WITHIN GROUP (ORDER BY {field}), ' ')"),
        ]
    }

    fn has_histogram(histogram: &Histogram, [bins, quantiles]: &[Option<String>; 2]) -> bool {
        let mut counts = vec![0; histogram.bins().len()];
        bins.iter().flat_map(|text| text.split(' ')).for_each(|bin| counts[bin.parse::<usize>().unwrap()] += 1);
        let mut exact = quantiles.iter().flat_map(|text| text.split(' ')).map(|text| text.parse::<f64>().unwrap());
        let is_bounded = |fraction: f64| match (histogram.quantile(fraction), exact.next()) {
            (Some(Quantile { low, estimate, high, .. }), Some(exact)) => {
                (low..=high).contains(&estimate) && (exact.is_nan() || (low..=high).contains(&exact))
            }
            (quantile, exact) => quantile.is_none() && exact.is_none(),
        };
        histogram.bins().iter().map(|bin| bin.count).eq(counts) && FRACTIONS.into_iter().all(is_bounded)
    }

    /// Whether `answer` is what the plaintext table says, or else how it differs.
    pub fn compare(&mut self, question: &Question, answer: &Answer) -> Result<(), String> {
        let bucket = question.every.map(|(_, interval, zone)| {
            Self::printed(&format!("time_bucket('{interval}', time, '{zone}')"), Kind::Time)
        });
        let keys: Vec<_> = bucket.into_iter().chain(question.by.iter().map(|&tag| tag.to_owned())).collect();
        let plain = question.measures.iter().map(|(field, statistic)| (field.clone(), *statistic, "true"));
        let measures: Vec<_> = plain.chain(question.filtered.iter().cloned()).collect();
        let pairs = measures.iter().map(|(field, statistic, condition)| self.measure(field, *statistic, condition));
        let pairs = pairs.chain(question.histograms.iter().map(|(field, bins)| Self::histogram(field, bins)));
        let select = keys.iter().cloned().chain(pairs.flatten()).collect::<Vec<_>>().join(", ");
        let [partition, grouping] = ["PARTITION BY $", "GROUP BY $ ORDER BY $"]
            .map(|clause| if keys.is_empty() { String::new() } else { clause.replace('$', &keys.join(", ")) });
        let elapsed = format!("extract(epoch FROM time - min(time) OVER ({partition})) AS elapsed");
        let source = format!("(SELECT *, {elapsed} FROM plain WHERE {}) AS selected", question.filter());
        let expected = text_rows(&mut self.plain, &format!("SELECT {select} FROM {source} {grouping}"));
        if answer.rows.len() != expected.len() {
            return Err(format!("{} rows, not {}", answer.rows.len(), expected.len()));
        }
        for (row, expected) in answer.rows.iter().zip(&expected) {
            let (expected_keys, pairs) = expected.split_at(keys.len());
            let (of_values, of_histograms) = pairs.as_chunks().0.split_at(measures.len());
            let keys = row.time.map(Value::Time).into_iter().chain(row.tags.iter().cloned());
            let mut values = row.values.iter().zip(&measures).zip(of_values);
            let agrees = (row.values.len(), row.histograms.len()) == (of_values.len(), of_histograms.len())
                && keys.zip(expected_keys).all(|(value, text)| Self::agrees(&value, text, 0.0))
                && values.all(|((value, (_, statistic, _)), pair)| Self::has_measure(value, *statistic, pair))
                && row.histograms.iter().zip(of_histograms).all(|(bins, pair)| Self::has_histogram(bins, pair));
            if !agrees {
                return Err(format!("{row:?}\n  is not {:.2000}", format!("{expected:?}")));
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

    /// Has shards delete the dead records that no snapshot names, as other stores do at once.
    pub fn collect_garbage(&mut self) {
        if timecrypt_testkit::has_shards() {
            let collect = "SELECT timecrypt.collect_garbage(id) FROM timecrypt.catalog WHERE to_regclass(schema_name || '.garbage') > 0";
            // A test may have damaged the table.
            let _ = self.plain.batch_execute(&format!("SET ROLE {}; {collect}; RESET ROLE", self.store.owner.role));
        }
    }

    /// Makes every rollup anew from all digests, over all time.
    pub fn force_refresh(&mut self) {
        let levels = "SELECT count(*) FROM timecrypt.catalog t, timecrypt._levels(t)";
        if self.store.is_community {
            for level in 1..=self.store_says(levels).parse().unwrap() {
                let relation = format!("tc_{}.rollup_{level}", self.table.name());
                let sql = format!("CALL refresh_continuous_aggregate('{relation}', NULL, NULL, force => true)");
                self.plain.batch_execute(&sql).unwrap();
            }
        } else if self.store.keeper.is_none() {
            self.store_says("SELECT timecrypt.rebuild_rollups(id) FROM timecrypt.catalog");
        }
        self.table.refresh_rollups().unwrap();
    }

    /// One value from plain SQL on the store, with `$` for the table's schema.
    pub fn store_says(&mut self, sql: &str) -> String {
        self.collect_garbage();
        timecrypt_testkit::text(&mut self.plain, &sql.replace('$', &format!("tc_{}", self.table.name())))
    }
}
