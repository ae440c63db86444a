//! The limits of a grant are those of its keys. These tests pass over [`crate::read::reach`], and
//! need the servers of `scripts/test.sh`.

mod coalition;
mod cohorts;
mod limits;
mod rogues;

use crate::*;
use std::cell::RefCell;
use timecrypt_testkit::{Store, User};

const HOUR: i64 = 3600;

fn client_of(user: &User) -> Client {
    Client::new(Home::open(user.home()).unwrap(), StoreAddress::parse_with(&user.url, |_| None).unwrap())
}

/// The one value of `x` that a host has in an hour. `y` is twice that.
fn value(host: &str, hour: i64) -> i64 {
    1000 * i64::from(host.as_bytes()[0]) + hour * hour
}

fn write(table: &Table, hosts: &[&str], hours: std::ops::Range<i64>) -> Result<Written> {
    let mut spool = table.spool()?;
    for (&host, hour) in hosts.iter().flat_map(|host| hours.clone().map(move |hour| (host, hour))) {
        let (time, x) = (Timestamp::from_seconds(hour * HOUR + 600), value(host, hour));
        spool.push(time, &[host.into()], &[x.into(), (2 * x).into()])?;
    }
    table.write(&mut spool)
}

fn spec() -> TableSpec {
    let fields = ["x", "y"].map(|name| Column::field(name, Kind::BigInt));
    TableSpec::new("t", [&[Column::time("time"), Column::tag("host", Kind::Text)][..], &fields].concat())
}

/// A table "t" whose windows are the hours since 1970.
struct Scene {
    store: Store,
    table: Table,
    /// Their homes last as long as this.
    guests: RefCell<Vec<User>>,
}

impl Scene {
    fn new(spec: &TableSpec) -> Self {
        let store = Store::new();
        Self { table: client_of(&store.owner).create_table(spec).unwrap(), store, guests: RefCell::default() }
    }

    fn guest(&self) -> Client {
        let user = self.store.add_user();
        let client = client_of(&user);
        client.home().accept_writing(self.table.owner(), "t").unwrap();
        self.table.set_access(&user.role, Access::Append).unwrap();
        self.guests.borrow_mut().push(user);
        client
    }

    /// Creates a view of the host "a", from one hour to another or for ever.
    fn view(&self, name: &str, from: i64, to: Option<i64>, change: impl FnOnce(&mut Policy)) {
        let (mut policy, time) = (Policy::new(name, "t"), |hour| Timestamp::from_seconds(hour * HOUR));
        (policy.filter, policy.from, policy.to) = (Filter::all().tag("host", ["a"]), Some(time(from)), to.map(time));
        change(&mut policy);
        self.table.create_view(&policy).unwrap();
    }

    fn grant(&self, view: &str, reader: &Client) -> Result<Vec<String>> {
        self.table.grant(view, &reader.home().public_key().into(), Leaks::Refuse)
    }
}
