//! A table with every kind of record and a past, and reads of it by every kind of reader, each
//! served from a recording.

use crate::scene::{minute, row, rows, spec, totals};
use crate::searches::search;
use crate::sharing::{daily, during, hosts, hour, hourly};
use crate::twin::{Question, Twin};
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use timecrypt::Statistic::*;
use timecrypt::*;
use timecrypt_testkit::User;
use timecrypt_testkit::tape::{Reply, Tape};

/// A read that waits for longer has hung.
const PATIENCE: Duration = Duration::from_secs(120);

/// An identity on one machine, which reaches the store by way of a tape.
pub struct Seat {
    pub tape: Tape,
    /// When its client stops waiting.
    pub deadline: Arc<Mutex<Instant>>,
    client: Client,
    table: Table,
    _user: User,
}

impl Seat {
    fn new(user: &User, owner: PublicKey) -> Rc<Self> {
        let (user, deadline) = (user.on_new_machine(), Arc::new(Mutex::new(Instant::now() + PATIENCE)));
        let (tape, hook) = (Tape::of(&user.url), deadline.clone());
        let is_late = move || Instant::now() > *hook.lock().unwrap();
        let client = Client::interruptible(Home::open(user.home()).unwrap(), tape.address(), is_late);
        client.home().trust(owner).unwrap();
        Rc::new(Self { table: client.table("t").unwrap(), tape, deadline, client, _user: user })
    }

    /// Drops the heads that it remembers.
    pub fn forget(&self) {
        self.tape.play(|_| None);
        self.client.forget_table("t").and_then(|_| self.client.table("t")).unwrap();
    }
}

/// What a reader knows before a read.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Start {
    Open,
    /// A new process, which fetches the directory and its tokens.
    Closed,
    /// Likewise, on a machine that has seen nothing and so may rightly believe the past.
    Blank,
}

#[derive(Clone)]
enum Ask {
    Query(Question),
    Scan(Question, Order),
    /// A histogram, a filtered count and a slope of `bytes`, from digests.
    Declared(Question),
    /// The rows with a high load, as a search finds them, or as a new watch does.
    Search(Question),
    Watch(Question),
    /// A quantile and a time-weighted average of `load`.
    Values(Question),
}

const HIGH: &str = "load > 262";

pub struct Probe {
    pub name: String,
    pub seat: Rc<Seat>,
    pub start: Start,
    ask: Ask,
    /// The lines of its answer, which has been compared with the plaintext table's.
    pub truth: Vec<String>,
    /// Those with rows that it gets now, and those that it got in states that are over.
    pub replies: Vec<Reply>,
    pub past: Vec<Reply>,
}

fn declared(question: &Question) -> Query<'static> {
    let high = "bytes > 500".parse().unwrap();
    question.query().measure_where("bytes", Count, high).measure("bytes", Slope).histogram("bytes", None)
}

impl Probe {
    /// Adds the lines of the answer as they come, so a scan that fails leaves some.
    pub fn run(&self, lines: &mut Vec<String>) -> Result<()> {
        let Seat { client, table, deadline, .. } = &*self.seat;
        *deadline.lock().unwrap() = Instant::now() + PATIENCE;
        if self.start == Start::Blank {
            client.forget_table("t")?;
        }
        let table = if self.start == Start::Open { table.clone() } else { client.table("t")? };
        let query = match &self.ask {
            Ask::Query(question) => question.query(),
            Ask::Declared(question) => declared(question),
            Ask::Values(question) => question.query().measure("load", P95).measure("load", TimeWeight),
            Ask::Search(question) => {
                return search(client, &table, question, HIGH).map(|(found, _)| lines.extend(found));
            }
            Ask::Watch(question) => {
                let (name, condition) = (rand::random::<u64>().to_string(), HIGH.parse().unwrap());
                let mut watch = table.watch((&name, hour(0)), question.selection(), &["load", "bytes"], &condition)?;
                let line = |of: &Match| format!("{} {} {}", of.time.micros(), of.stream.tag("host"), of.fields[1]);
                return watch
                    .look(PATIENCE, |matches| {
                        lines.extend(matches.iter().map(line));
                        Ok(())
                    })
                    .map(drop);
            }
            Ask::Scan(question, order) => {
                let mut scan = table.scan(&question.selection(), &["load", "bytes"], *order)?;
                while let Some(row) = scan.next_row()? {
                    lines.push(format!("{} {} {} {}", row.time().micros(), row.stream(), row.field(0), row.field(1)));
                }
                if matches!(order, Order::Any | Order::Latest) {
                    lines.sort();
                }
                return Ok(());
            }
        };
        let answer = table.query(&query)?;
        lines.push(format!("{:?} {:?}", answer.rows, answer.notes));
        Ok(())
    }

    fn record(&mut self) {
        let (replies, mut lines) = (Arc::new(Mutex::new(Vec::new())), Vec::new());
        let recorded = replies.clone();
        self.seat.tape.play(move |reply| {
            recorded.lock().unwrap().push(reply.clone());
            None
        });
        self.run(&mut lines).unwrap_or_else(|error| panic!("{}: {error}", self.name));
        (self.truth, self.replies) = (lines, replies.lock().unwrap().clone());
        self.seat.tape.play(|_| None);
    }

    fn compare_with_plaintext(&self, twin: &mut Twin) {
        match &self.ask {
            Ask::Query(question) => drop(twin.check_on(&self.seat.table, question)),
            Ask::Scan(question, order) => twin.check_scan(&self.seat.table, question, *order),
            Ask::Search(question) | Ask::Watch(question) => {
                let mut found = self.truth.clone();
                found.sort();
                assert!(!found.is_empty() && found == twin.matching(question, HIGH), "{}: {found:?}", self.name);
            }
            Ask::Values(question) => {
                twin.check_sketches(&self.seat.table, question);
                twin.check_over_time(&self.seat.table, question);
            }
            Ask::Declared(question) => {
                let answer = self.seat.table.query(&declared(question)).unwrap();
                let ([row], 0) = (&answer.rows[..], answer.read.chunks) else { panic!("{answer:?}") };
                let (bins, slope) = (row.histograms[0].bins(), row.values[1].as_f64().unwrap());
                let sql = format!(
                    "SELECT count(*) FILTER (WHERE bytes > 500) = {} AND count(*) FILTER (WHERE bytes < 300) = {} \
                     AND count(*) FILTER (WHERE bytes >= 700) = {} \
                     AND abs(regr_slope(bytes, extract(epoch FROM time)) / {slope} - 1) < 1e-6 \
                     FROM plain WHERE time < '{}'",
                    row.values[0],
                    bins[0].count,
                    bins[2].count,
                    question.to.unwrap()
                );
                assert_eq!(twin.store_says(&sql), "t", "{sql}");
            }
        }
    }
}

/// With seats of their own, which have seen nothing yet.
fn probes(twin: &Twin, [points, windows, envelopes, pooled]: &[Arc<User>; 4]) -> Vec<Probe> {
    let seat = |user: &User| Seat::new(user, twin.table.owner());
    let [owner, blank_owner] = [(); 2].map(|()| seat(&twin.store.owner));
    let [points, windows, blank_envelopes, envelopes, pooled] =
        [points, windows, envelopes, envelopes, pooled].map(|user| seat(user));
    let by_host = |field, statistics| Question { by: vec!["host"], ..Question::of(field, statistics) };
    let (moments, extremes) = (by_host("load", &[Count, Avg, Variance]), by_host("bytes", &[Min, Max, Sum]));
    let ragged = Question { from: Some(minute(46 * 60 + 30)), to: Some(minute(52 * 60 + 10)), ..moments.clone() };
    let six_hourly = Question { every: Some(("6h", "6 h", "UTC")), ..extremes.clone() };
    let of_a = |hours| Question::default().of_hosts(&["a"]).during(hours);
    let (query, scan) = (Ask::Query, Ask::Scan);
    let all = [
        ("owner: all time", &owner, Start::Open, query(moments.clone())),
        ("owner: ragged", &owner, Start::Open, query(ragged.clone())),
        ("owner: hours", &owner, Start::Open, query(hourly().during(78..83))),
        ("owner: summaries", &owner, Start::Open, query(extremes.during(24..73))),
        ("owner: downsampled", &owner, Start::Open, query(six_hourly.during(12..30))),
        ("owner: declared", &owner, Start::Open, Ask::Declared(Question::default().during(0..72))),
        ("owner: values", &owner, Start::Open, Ask::Values(crate::values::by_host().during(24..80))),
        ("owner: search", &owner, Start::Open, Ask::Search(Question::default().during(24..100))),
        ("owner: watch", &owner, Start::Open, Ask::Watch(Question::default().during(60..100))),
        ("owner: scan", &owner, Start::Open, scan(Question::default().during(78..84), Order::Any)),
        ("owner: scan back", &owner, Start::Open, scan(of_a(92..100), Order::Descending)),
        ("owner: latest", &owner, Start::Open, scan(Question::default().during(90..100), Order::Latest)),
        ("owner: blank", &blank_owner, Start::Blank, query(totals())),
        ("points: ragged", &points, Start::Open, query(ragged.of_hosts(&["a"]))),
        ("points: scan", &points, Start::Open, scan(of_a(78..86), Order::Ascending)),
        ("points: closed", &points, Start::Closed, scan(of_a(80..82), Order::Any)),
        ("windows: days", &windows, Start::Open, query(daily().during(0..96))),
        ("windows: extremes", &windows, Start::Open, query(extremes.during(47..73))),
        ("envelopes: buckets", &envelopes, Start::Open, query(six_hourly.during(18..42))),
        ("envelopes: days", &envelopes, Start::Open, query(daily().during(0..72))),
        ("pooled: days", &pooled, Start::Open, query(Question { by: Vec::new(), ..daily().during(0..72) })),
        ("envelopes: blank", &blank_envelopes, Start::Blank, query(daily().during(24..48))),
    ];
    let probe = |(name, seat, start, ask): (&str, &Rc<Seat>, Start, Ask)| {
        let (truth, replies, past) = Default::default();
        let mut probe = Probe { name: name.into(), seat: seat.clone(), start, ask, truth, replies, past };
        probe.record();
        probe
    };
    all.map(probe).into()
}

/// The probes, whose past has revoked writers, an old state, records that have died since, and an aborted batch.
pub fn eventful() -> (Twin, Vec<Probe>) {
    let declarations =
        "histogram(bytes, edges 300 700); filter(bytes > 500); trend(bytes); sketch(load); time_weight(load)";
    let mut twin =
        Twin::new(Declaration::parse_list(declarations).unwrap().into_iter().fold(spec(), TableSpec::statistic));
    twin.table.allow_search(true, Leaks::Accept).unwrap();
    let both = |minutes: &[i64]| [rows("a", minutes.to_vec()), rows("b", minutes.to_vec())].concat();
    twin.write(&both(&(0..96 * 60).step_by(45).collect::<Vec<_>>()));
    let writers = [Filter::all(), hosts(&["a"])].map(|filter| twin.writer(&filter));
    twin.write_by(&writers[0].table(), &both(&[1501, 1502, 2900]));
    twin.write_by(&writers[1].table(), &rows("a", [2901, 4700]));
    writers.iter().for_each(|writer| twin.table.revoke_writer(writer.key).unwrap());
    let views = [
        ("points", format!(r#""where": {{"host": "a"}}, {}"#, during(30..90))),
        ("windows", r#""stats": ["count", "sum", "min", "max"]"#.into()),
        ("envelopes", r#""stats": ["count", "sum", "min", "max"], "resolution": "6h""#.into()),
        ("pooled", r#""fields": ["bytes"], "stats": ["count", "sum"], "resolution": "12h""#.into()),
    ];
    let readers = views.map(|(name, members)| twin.reader(name, &members).user);
    twin.table.refresh_rollups().unwrap();
    let old = probes(&twin, &readers);

    twin.table.roll_up(hour(0)..hour(24), Some(Duration::from_secs(6 * 3600))).unwrap();
    let corrected = [row("a", 80 * 60 + 15, 5), row("a", 81 * 60, 6)];
    twin.table.write_with(&mut twin.spool(&corrected), &WriteOptions::new().existing(Existing::Replace)).unwrap();
    twin.clear_plain(&corrected);
    twin.insert_plain(&corrected);
    twin.table.refresh_rollups().unwrap();
    twin.write_to_tail(&both(&[5800, 5801, 5900]));

    twin.save("fork");
    let (elsewhere, late) = (twin.store.owner.on_new_machine(), |n| [row("a", 4801, n), row("b", 4802, n)]);
    elsewhere.client().table("t").unwrap().write(&mut twin.spool(&late(-1))).unwrap();
    let aborted = probes(&twin, &readers);
    twin.restore("fork");
    twin.write(&late(1));

    let mut present = probes(&twin, &readers);
    for ((probe, old), aborted) in present.iter_mut().zip(old).zip(aborted) {
        probe.compare_with_plaintext(&mut twin);
        probe.past = [old.replies, aborted.replies].concat();
    }
    (twin, present)
}
