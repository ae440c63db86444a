//! A table `t`, its plaintext twin, and the command that writes it.

use std::io::Write;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use timecrypt::*;
use timecrypt_testkit::{TextRows, User, connect, postgres, text_rows, variable};

pub const DAY: i64 = 86_400;
/// 2025-01-01, in days.
pub const START: i64 = 20_089;

/// Seconds, a host and a number.
pub type Row = (i64, String, i64);

/// Rows of each host, seven minutes apart from the start of `day`.
pub fn rows(day: i64, hosts: &[&str], count: i64) -> Vec<Row> {
    let row = |host: &str, n: i64| {
        (day * DAY + 420 * n, host.to_owned(), (day * 7919 + n * n * 31 + i64::from(host.as_bytes()[0])) % 1000)
    };
    hosts.iter().flat_map(|host| (0..count).map(move |n| row(host, n))).collect()
}

pub fn midnight(day: i64) -> Timestamp {
    Timestamp::from_seconds(day * DAY)
}

pub fn today() -> i64 {
    Timestamp::now().micros() / 1_000_000 / DAY
}

pub fn days(count: i64) -> Duration {
    Duration::from_secs((count * DAY) as u64)
}

pub fn create(owner: &User) -> Table {
    let columns = [Column::time("time"), Column::tag("host", Kind::Text), Column::field("n", Kind::BigInt)];
    owner.client().create_table(&TableSpec::new("t", columns)).unwrap()
}

pub fn spool(table: &Table, rows: &[Row]) -> Spool {
    let mut spool = Spool::new(&table.columns()[..3]).unwrap();
    for (time, host, n) in rows {
        spool.push(Timestamp::from_seconds(*time), &[host.as_str().into()], &[(*n).into()]).unwrap();
    }
    spool
}

pub fn csv(rows: &[Row]) -> String {
    let lines = rows.iter().map(|(time, host, n)| format!("{},{host},{n}\n", Timestamp::from_seconds(*time)));
    std::iter::once("time,host,n\n".to_owned()).chain(lines).collect()
}

pub fn insert(rows: &[Row]) -> String {
    let values: Vec<_> = rows.iter().map(|(time, host, n)| format!("(to_timestamp({time}), '{host}', {n})")).collect();
    format!("INSERT INTO t VALUES {}", values.join(", "))
}

pub fn import_into(gateway: &mut postgres::Client) {
    gateway.batch_execute("IMPORT FOREIGN SCHEMA timecrypt FROM SERVER store INTO public").unwrap();
}

pub fn count(table: &Table) -> Result<i64> {
    let answer = table.query(&Query::default().measure("n", Statistic::Count))?;
    Ok(answer.rows[0].values[0].to_string().parse().unwrap())
}

pub fn kind<T>(result: Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

/// Lets `user` find the table and agree to write to it, and gives its key.
pub fn admit(table: &Table, user: &User, access: Access) -> PublicKey {
    let client = user.client();
    table.set_access(&user.role, access).unwrap();
    client.home().accept_writing(table.owner(), table.name()).unwrap();
    client.home().public_key()
}

#[track_caller]
pub fn audit(user: &User) {
    let report = user.client().auditor("t").unwrap().audit(None).unwrap();
    assert!(report.faults.is_empty() && report.records > 0, "{report:?}");
}

/// What a table should hold, on a server that no test disturbs.
pub struct Truth(pub postgres::Client);

impl Truth {
    pub fn new() -> Self {
        let mut plain = connect(&variable("TIMECRYPT_TEST_STORE"));
        plain.batch_execute("CREATE TEMP TABLE t (time timestamptz, host text, n bigint)").unwrap();
        Self(plain)
    }

    pub fn add(&mut self, rows: &[Row]) {
        self.0.batch_execute(&insert(rows)).unwrap();
    }

    pub fn write(&mut self, table: &Table, rows: &[Row]) {
        table.write(&mut spool(table, rows)).unwrap();
        self.add(rows);
    }

    pub fn count(&mut self) -> i64 {
        self.0.query_one("SELECT count(*) FROM t", &[]).unwrap().get(0)
    }

    fn rows(&mut self, sql: &str) -> Vec<String> {
        let join = |row: Vec<Option<String>>| row.into_iter().flatten().collect::<Vec<_>>().join(" ");
        text_rows(&mut self.0, sql).into_iter().map(join).collect()
    }

    /// Compares the statistics of each day and host, and every point that has not decayed.
    #[track_caller]
    pub fn check(&mut self, table: &Table) {
        let statistics = [Statistic::Count, Statistic::Sum, Statistic::Min, Statistic::Max];
        let query = statistics.into_iter().fold(Query::default(), |query, statistic| query.measure("n", statistic));
        let line = |row: &AnswerRow| {
            let values: Vec<_> = row.tags.iter().chain(&row.values).map(Value::to_string).collect();
            format!("{} {}", row.time.unwrap().micros() / 1_000_000, values.join(" "))
        };
        let answer = table.query(&query.by("host").every("1d".parse().unwrap())).unwrap();
        let daily = "SELECT extract(epoch FROM date_trunc('day', time))::bigint, host, count(*), sum(n), min(n), max(n)
                     FROM t GROUP BY 1, 2 ORDER BY 1, 2";
        assert_eq!(answer.rows.iter().map(line).collect::<Vec<_>>(), self.rows(daily));

        let from = table.decayed().last().map_or(midnight(0), |decayed| decayed.times.end);
        let (mut scan, mut points) =
            (table.scan(&Selection::all().from(from), &["n"], Order::Ascending).unwrap(), Vec::new());
        while let Some(row) = scan.next_row().unwrap() {
            points.push(format!("{} {} {}", row.time().micros() / 1_000_000, row.stream().tag("host"), row.field(0)));
        }
        let mut expected =
            self.rows(&format!("SELECT extract(epoch FROM time)::bigint, host, n FROM t WHERE time >= '{from}'"));
        points.sort();
        expected.sort();
        assert_eq!(points, expected);
    }

    #[track_caller]
    pub fn check_gateway(&mut self, gateway: &mut postgres::Client) {
        let [actual, expected]: [TextRows; 2] = [gateway, &mut self.0]
            .map(|sql| text_rows(sql, "SELECT host, count(*), sum(n) FROM t GROUP BY 1 ORDER BY 1"));
        assert_eq!(actual, expected);
    }
}

pub const IMPORT: &str = "import t - --tag host";

/// `timecrypt` with the words of `line`, as `user`.
pub fn timecrypt(user: &User, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_timecrypt"));
    command.args(line.split_whitespace()).env("TIMECRYPT_HOME", user.home()).env("TIMECRYPT_STORE", &user.url);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn start(command: &mut Command, input: String) -> Child {
    let mut child = command.spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    // A command that fails or is killed closes the pipe unread.
    std::thread::spawn(move || stdin.write_all(input.as_bytes()));
    child
}

/// A command that has ended.
pub struct Run {
    /// `None` if it was killed.
    pub status: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Run {
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code(), out, err }
    }

    pub fn new(command: &mut Command) -> Self {
        Self::of(start(command, String::new()))
    }

    pub fn with(command: &mut Command, rows: &[Row]) -> Self {
        Self::of(start(command, csv(rows)))
    }

    #[track_caller]
    pub fn says(self, status: i32, mention: &str) -> Self {
        assert!(self.status == Some(status) && self.err.contains(mention), "{:?}: {}", self.status, self.err);
        self
    }
}
