//! What both kinds of scan need when they start: parameters, the range, the streams and a snapshot.

use crate::access::rewrite;
use crate::error::{self, report};
use crate::pg::{self, Comparator, Datum, Memory, Ref, ScanNode, ThreadBound};
use crate::recipe::{Comparison, Listed, Operator, Recipe};
use crate::rows;
use crate::shape::Shape;
use crate::types::{self, Codec};
use pgrx::pg_sys::{self, AttrNumber, CustomScanState};
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting};
use std::cell::RefCell;
use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;
use timecrypt::{
    Answer, ErrorKind, Kind, Note, Query, Result, Role, Selection, Snapshot, Statistic, Stream, Timestamp, Value, View,
};

const MINUTE: i64 = 60_000_000;
/// How far a change of the clocks can put times out of order.
const CLOCK_CHANGE: i64 = 240 * MINUTE;

static MAX_AGE: GucSetting<i32> = GucSetting::<i32>::new(0);

pub fn register_max_age() {
    GucRegistry::define_int_guc(
        c"timecrypt.max_age",
        c"Fails a read of a stream that was last signed longer ago than this.",
        c"0 allows any age.",
        &MAX_AGE,
        0,
        i32::MAX,
        GucContext::Userset,
        GucFlags::UNIT_S,
    );
}

fn limit_age(selection: Selection<'_>) -> Selection<'_> {
    match MAX_AGE.get() {
        0 => selection,
        seconds => selection.max_age(Duration::from_secs(seconds.unsigned_abs().into())),
    }
}

pub struct Context<'q> {
    pub recipe: Recipe,
    pub shape: Shape,
    pub node: ScanNode<'q>,
    snapshot: Rc<Snapshot>,
    told: RefCell<Vec<Note>>,
}

impl<'q> Context<'q> {
    pub fn new(node: Ref<'q, CustomScanState>) -> Self {
        let recipe = Recipe::from_list(node.plan().custom_private());
        let shape = Shape::load(recipe.relation, recipe.user.unwrap_or_else(pg::current_user));
        let node = ScanNode::new(node);
        let snapshot = shape.remote.snapshot(node.estate().es_snapshot());
        if pg::is_in_cursor() && !snapshot.has_begun() {
            shape.remote.check(snapshot.refresh(&shape.table));
        }
        Self { snapshot, recipe, shape, node, told: RefCell::default() }
    }

    /// Sends each note as a notice, once however often the scan is repeated.
    pub fn tell(&self, notes: &[Note]) {
        for note in notes {
            if !self.told.borrow().contains(note) {
                self.told.borrow_mut().push(note.clone());
                pgrx::notice!("{}: {note}", self.shape.table.name());
            }
        }
    }

    /// Evaluates a bucket's expression, in which a `CaseTestExpr` stands for the time.
    pub fn evaluate_at<'m>(&'m self, expression: usize, time: Timestamp, memory: Memory<'m>) -> Option<Datum<'m>> {
        self.node.evaluate_at(expression, self.shape.time().codec.time(time).word(), memory)
    }

    /// The values that a condition lists and that a tag of this kind can have. NULL equals nothing.
    fn listed_values(&self, listed: &Listed, kind: Kind, memory: Memory<'_>) -> Vec<Value<'static>> {
        let Some(datum) = self.node.evaluate(listed.expression, memory) else { return Vec::new() };
        let datums = if listed.is_array { datum.elements(memory) } else { vec![datum] };
        let Some(oid) = datums.first().map(|datum| pg::base_type(datum.oid())) else { return Vec::new() };
        // The operator takes an integer, or else whatever has the bytes of `text`.
        let codec = match types::kind_of(oid) {
            Some(kind @ (Kind::SmallInt | Kind::Integer | Kind::BigInt)) => Codec::new(oid, kind),
            _ => Codec::new(pg_sys::TEXTOID, Kind::Text),
        };
        let values = datums.into_iter().map(|datum| codec.value(datum, memory).into_owned());
        values.filter(|value| kind.accept(value).is_ok()).collect()
    }

    /// The values that each of the plan's conditions lists now.
    pub fn listed(&self) -> Vec<Vec<Value<'static>>> {
        let kind = |listed: &Listed| self.shape.planned(listed.tag, &[Role::Tag]).column.kind;
        self.node
            .briefly(|memory| self.recipe.listed.iter().map(|of| self.listed_values(of, kind(of), memory)).collect())
    }

    /// The times that the plan's bounds leave now, or for a zoned bound some more.
    pub fn bounded(&self) -> Range<i64> {
        let times = self.recipe.bounds.iter().map(|bound| self.node.briefly(|memory| self.times(bound, false, memory)));
        times.fold(i64::MIN..i64::MAX, |a, b| a.start.max(b.start)..a.end.min(b.end))
    }

    /// The times that satisfy a bound. This asks PostgreSQL's own comparison, by bisection, so every
    /// pairing of types means what it means there.
    fn times(&self, bound: &Comparison, must_be_exact: bool, memory: Memory<'_>) -> Range<i64> {
        let all = Timestamp::STORABLE.start.micros()..Timestamp::STORABLE.end.micros();
        let Some(value) = self.node.evaluate(bound.expression, memory) else { return all.start..all.start };
        if let Some(clock) = self.shape.clock {
            // PostgreSQL checks the bound again, so the range may be wider.
            let codec = types::kind_of(value.oid()).map(|kind| Codec::new(value.oid(), kind));
            let Some(Value::Int(ticks)) = codec.map(|codec| codec.value(value, memory)) else { return all };
            let time = clock.time(ticks).micros();
            return match bound.operator {
                Operator::Less | Operator::LessOrEqual => all.start..time + 1,
                Operator::Equal => time..time + 1,
                Operator::Greater | Operator::GreaterOrEqual => time..all.end,
            };
        }
        let (mut comparator, codec) = (Comparator::new(bound.function, memory), self.shape.time().codec);
        let mut compare = |time: i64| {
            let time = Timestamp::from_micros(time);
            let left = bound.bucket.map_or(Some(codec.time(time)), |bucket| self.evaluate_at(bucket, time, memory));
            left.map_or(Ordering::Greater, |left| comparator.compare(left, value))
        };
        let mut first = |least: Ordering| {
            let (mut low, mut high) = (all.start, all.end);
            while low < high {
                let middle = low + (high - low) / 2;
                if compare(middle) >= least { high = middle } else { low = middle + 1 }
            }
            // Clock times in an hour that the zone skips compare like those of the hour after it.
            let nearby = (1..=8).filter(|_| bound.is_zoned).map(|quarters| quarters * 15 * MINUTE);
            let is_sharp =
                nearby.into_iter().all(|step| compare(low + step - 1) >= least && compare(low - step) < least);
            (low, is_sharp || low == all.start || low == all.end)
        };
        let start = match bound.operator {
            Operator::Less | Operator::LessOrEqual => (all.start, true),
            Operator::Equal | Operator::GreaterOrEqual => first(Ordering::Equal),
            Operator::Greater => first(Ordering::Greater),
        };
        let end = match bound.operator {
            Operator::Greater | Operator::GreaterOrEqual => (all.end, true),
            Operator::Equal | Operator::LessOrEqual => first(Ordering::Greater),
            Operator::Less => first(Ordering::Equal),
        };
        // A bucket can step back for any length of time, which no probe would be sure to find.
        if start.1 && end.1 && !(bound.is_zoned && bound.bucket.is_some()) {
            return start.0..end.0;
        } else if must_be_exact && bound.bucket.is_none() {
            report(error::NOT_SUPPORTED, "a bound on a timestamp column lies in the hour after the clocks go forward")
                .detail("There the session's time zone does not keep timestamps in order.")
                .hint("Cast the bound to timestamp, or set the time zone to UTC.")
                .raise();
        }
        start.0 - CLOCK_CHANGE..end.0 + CLOCK_CHANGE
    }

    /// Calls `read` with what the plan selects now. `tags` says where in the scan tuple each tag goes that
    /// the filters use. Unless the range `must_be_exact`, it may be wider than a zoned bound.
    pub fn select<T>(
        &self,
        tags: &[(usize, AttrNumber)],
        must_be_exact: bool,
        read: impl FnOnce(&Snapshot, Selection<'_>) -> Result<T>,
    ) -> T {
        self.select_within(tags, (&self.recipe.bounds, must_be_exact), read)
    }

    /// Like [`Self::select`], without the bounds that differ between runs of the scan.
    pub fn select_for_all_runs<T>(&self, read: impl FnOnce(&Snapshot, Selection<'_>) -> Result<T>) -> T {
        let is_steady =
            |bound: &Comparison| !bound.bucket.into_iter().chain([bound.expression]).any(|at| self.node.varies(at));
        let bounds: Vec<_> = self.recipe.bounds.iter().copied().filter(is_steady).collect();
        self.select_within(&self.filter_tags(), (&bounds, false), read)
    }

    fn select_within<T>(
        &self,
        tags: &[(usize, AttrNumber)],
        (bounds, must_be_exact): (&[Comparison], bool),
        read: impl FnOnce(&Snapshot, Selection<'_>) -> Result<T>,
    ) -> T {
        // A subquery runs at its first use. Within a filter, it would wait for the snapshot that this read holds.
        self.node.run_subqueries();
        let tags: Vec<(usize, &str, Codec)> = tags
            .iter()
            .map(|&(index, number)| {
                let attribute = self.shape.planned(number, &[Role::Tag]);
                (index, attribute.column.name.as_str(), attribute.codec)
            })
            .collect();
        let hold = |filters: &[usize], values: &mut dyn Iterator<Item = &Value<'_>>| {
            self.node.holds(filters, |row| {
                for ((index, _, codec), value) in tags.iter().zip(values) {
                    row.set(*index, codec.datum(value, row.memory()));
                }
            })
        };
        let hold_for =
            |filters: &[usize], stream: &Stream| hold(filters, &mut tags.iter().map(|(_, name, _)| stream.tag(name)));
        let Recipe { tag_filters, fallible, .. } = &self.recipe;
        // A second query would show the store what an oblivious one is about.
        if fallible.is_empty() || self.shape.remote.client.is_oblivious() {
            return self.read(&|stream| hold_for(tag_filters, stream), (bounds, must_be_exact), read);
        }

        // A stream stays listed when its rows are gone, and a plaintext table would not try a condition on it.
        let infallible: Vec<_> = tag_filters.iter().copied().filter(|filter| !fallible.contains(filter)).collect();
        let (probes, probed) = (probes(&self.shape), if self.shape.table.decayed().is_empty() { bounds } else { &[] });
        let present = self.read(&|stream| hold_for(&infallible, stream), (probed, false), |snapshot, selection| {
            let query = tags.iter().fold(Query::new(selection), |query, (_, name, _)| query.by(name));
            ask_with_probes(&probes, &query, |query| snapshot.query(&self.shape.table, query))
        });
        let groups = present.rows.into_iter().map(|row| row.tags);
        let passed: BTreeSet<_> = groups.filter(|values| hold(fallible, &mut values.iter())).collect();
        let values = |stream: &Stream| -> Vec<_> { tags.iter().map(|(_, name, _)| stream.tag(name).clone()).collect() };
        self.read(&|stream| passed.contains(&values(stream)), (bounds, must_be_exact), read)
    }

    /// Calls `read` with the streams that pass `filter`, and the times within `bounds`.
    fn read<T>(
        &self,
        filter: &dyn Fn(&Stream) -> bool,
        (bounds, must_be_exact): (&[Comparison], bool),
        read: impl FnOnce(&Snapshot, Selection<'_>) -> Result<T>,
    ) -> T {
        let filter = ThreadBound::new(filter);
        let filter = |stream: &Stream| filter.get()(stream);
        let mut selection = limit_age(Selection::all()).whole();
        if !self.recipe.tag_filters.is_empty() {
            let used = self.recipe.filter_tags.iter().map(|&tag| &self.shape.planned(tag, &[Role::Tag]).column.name);
            selection = selection.streams(&filter).showing(used);
        }
        for (listed, values) in self.recipe.listed.iter().zip(self.listed()) {
            selection = selection.tag(&self.shape.planned(listed.tag, &[Role::Tag]).column.name, values);
        }
        for bound in bounds {
            let times = self.node.briefly(|memory| self.times(bound, must_be_exact, memory));
            selection = selection.from(Timestamp::from_micros(times.start)).to(Timestamp::from_micros(times.end));
        }
        let command = self.node.estate().es_snapshot().curcid();
        let read = |selection: Selection<'_>| read(&self.snapshot, selection);
        rows::with_pending((&self.shape, &self.snapshot), selection, |pending| pending.visible_at(command), read)
    }

    /// Where the tags that the filters use are, in a row with the table's columns.
    pub fn filter_tags(&self) -> Vec<(usize, AttrNumber)> {
        self.recipe.filter_tags.iter().map(|&number| (number as usize - 1, number)).collect()
    }

    /// Whether the bounds leave less than a window, of a table that has all its rows.
    pub fn is_narrow(&self) -> bool {
        self.node.run_subqueries();
        let times = self.recipe.bounds.iter().map(|bound| self.node.briefly(|memory| self.times(bound, true, memory)));
        let times = times.reduce(|a, b| a.start.max(b.start)..a.end.min(b.end));
        let table = &self.shape.table;
        times.is_some_and(|times| times.end - times.start < table.window().as_micros() as i64)
            && table.decayed().is_empty()
    }

    /// Deletes what the plan selects.
    pub fn delete(&self, is_counted: bool) {
        let (tags, estate) = (self.filter_tags(), self.node.estate());
        let deletion = self.select(&tags, true, |snapshot, selection| snapshot.deletion(&self.shape.table, &selection));
        let command = estate.es_output_cid();
        if self.shape.pending().is_some_and(|pending| pending.borrow().visible_at(command) != timecrypt::Mark::END) {
            report(
                error::CHANGED_TWICE,
                format!("a function in this DELETE has changed \"{}\"", self.shape.table.name()),
            )
            .hint("Call it in a statement of its own.")
            .raise();
        }
        let rows = rewrite::delete_range(&self.shape, deletion, command);
        estate.count_processed(if is_counted { rows } else { 0 });
    }
}

/// A column and a statistic that `view` opens wherever it holds a stream.
fn probe(view: &View, shape: &Shape) -> Option<(String, Statistic)> {
    let time = shape.time().column.name.clone();
    if view.counts_rows {
        Some((time, Statistic::Count))
    } else if view.stats.contains(&"min") {
        Some((time, Statistic::Min))
    } else {
        let is_shared = |name: &String| view.fields.as_ref().is_none_or(|fields| fields.contains(name));
        let mut fields = shape.table.readable_columns().into_iter().filter(|column| column.role == Role::Field);
        fields
            .find(|field| field.kind.is_number() && is_shared(&field.name))
            .map(|field| (field.name, Statistic::Count))
    }
}

/// What to ask in place of nothing, to find the groups that have rows for a reader whose views may not open the
/// number of rows. Each view is covered. The list is empty for an identity that has only points.
pub fn probes(shape: &Shape) -> Vec<(String, Statistic)> {
    let (views, mut probes) = (shape.views(), Vec::new());
    if views.iter().any(|view| view.resolution.is_some()) {
        for probe in views.iter().filter_map(|view| probe(view, shape)) {
            if !probes.contains(&probe) {
                probes.push(probe);
            }
        }
    }
    probes
}

/// The answer to `query`, or with `probes` the groups that any of them finds.
pub fn ask_with_probes(
    probes: &[(String, Statistic)],
    query: &Query<'_>,
    run: impl Fn(&Query<'_>) -> Result<Answer>,
) -> Result<Answer> {
    if probes.is_empty() {
        return run(query);
    }
    union(probes.iter().map(|(of, statistic)| run(&query.clone().measure(of, *statistic))))
}

/// The groups that any of `answers` has. A probe's view may lack the streams or times that were asked for.
fn union(answers: impl Iterator<Item = Result<Answer>>) -> Result<Answer> {
    let is_refusal = |error: &timecrypt::Error| error.kind() == ErrorKind::NotGranted;
    let joined = answers.reduce(|all, more| match (all, more) {
        (Ok(mut all), Ok(more)) => {
            all.notes.retain(|note| more.notes.contains(note));
            all.read += more.read;
            all.rows.extend(more.rows);
            Ok(all)
        }
        (other, Err(error)) | (Err(error), other) if is_refusal(&error) => other,
        (Err(error), _) | (_, Err(error)) => Err(error),
    });
    let mut answer = joined.unwrap_or_else(|| unreachable!("there is a probe"))?;
    answer.rows.iter_mut().for_each(|row| row.values.clear());
    answer.rows.sort_by(|a, b| (a.time, &a.tags).cmp(&(b.time, &b.tags)));
    answer.rows.dedup();
    Ok(answer)
}
