//! Cohorts: several owners let an analyst read their common totals, and nothing of one member.
//!
//! For each bucket a member publishes its lanes plus a mask for every other member,
//!
//! ```text
//! lane + Σ ± PRF(key shared with that member, bucket, lane)
//! ```
//!
//! with the sign set by their order, so masks cancel only in the total of all. The result is sealed
//! under a key that the member shares with the analyst, which authenticates it and keeps the total
//! from the store.

pub mod analyst;
pub mod member;

use crate::share::policy::Object;
use crate::share::views::DEFAULT_GRACE_SECONDS;
use std::sync::Arc;
use std::time::Duration;
use timecrypt_core::codec::{Format, Writer};
use timecrypt_core::ids::Hash;
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::crypto::prf::{Key, Label, hash};
use timecrypt_seal::data::buckets::Cut;
use timecrypt_seal::data::tally::Statistic;
use timecrypt_seal::data::time::{Timestamp, WindowLength};
use timecrypt_seal::data::value::Kind;
use timecrypt_seal::directory::ledger::Resolution;
use timecrypt_seal::error::{Error, Result};
use timecrypt_seal::limits;
use timecrypt_seal::record::lanes;
use timecrypt_seal::schema::check_name;

/// With two, either learns the other's data from the total.
const MEMBERS: std::ops::RangeInclusive<usize> = 3..=10_000;
/// Whatever its members' fields are, a cohort's are floats.
const KIND: Kind = Kind::Float8;

/// A fixed list of members, an analyst, and what they add up. Everyone has the same JSON, which is
/// exchanged out of band like the keys in it.
///
/// ```json
/// {"name": "street", "analyst": "timecrypt1…", "members": ["timecrypt1…", "timecrypt1…", "timecrypt1…"],
///  "fields": ["kwh"], "resolution": "1d", "timezone": "Europe/Berlin", "from": "2025-01-01"}
/// ```
#[derive(Clone)]
pub struct Cohort {
    text: String,
    id: Hash,
    name: String,
    analyst: PublicKey,
    /// In order.
    members: Vec<PublicKey>,
    fields: Vec<String>,
    resolution: Arc<Resolution>,
    from: Timestamp,
    has_squares: bool,
}

impl Cohort {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The hash of all its terms. Members compare this.
    pub fn id(&self) -> [u8; 32] {
        self.id
    }

    /// The one identity that can read its totals.
    pub fn analyst(&self) -> PublicKey {
        self.analyst
    }

    /// Its members.
    pub fn members(&self) -> &[PublicKey] {
        &self.members
    }

    /// The fields that it adds up.
    pub fn fields(&self) -> &[String] {
        &self.fields
    }

    /// Its buckets, such as `1d in Europe/Berlin`.
    pub fn resolution(&self) -> &str {
        &self.resolution.cut.name
    }

    fn cut(&self) -> &Cut {
        &self.resolution.cut
    }

    /// The lanes of one field: those of its totals, then those of its squares.
    fn shape(&self) -> [usize; 2] {
        let shape = lanes::shape(KIND);
        [shape[0].into(), if self.has_squares { shape[1].into() } else { 0 }]
    }

    fn lanes(&self) -> usize {
        self.fields.len() * self.shape().iter().sum::<usize>()
    }
}

/// The key of one contribution, from the key that its member shares with the analyst.
fn contribution_key(pair: &Key, member: usize, bucket: Timestamp, salt: &[u8; 16]) -> Key {
    pair.derive(Label::CONTRIBUTION, &[&(member as u32).to_le_bytes(), &bucket.0.to_le_bytes(), salt])
}

/// Reads JSON.
impl std::str::FromStr for Cohort {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let keys = ["name", "analyst", "members", "fields", "resolution", "timezone", "from", "grace", "stats"];
        let object = Object::parse(text, "cohort", &keys)?;
        let (name, analyst) = (object.required("name")?, object.required("analyst")?.parse::<PublicKey>()?);
        check_name("cohort", &name)?;
        let members = object.texts("members")?.unwrap_or_default();
        let mut members = members.iter().map(|member| member.parse()).collect::<Result<Vec<PublicKey>>>()?;
        members.sort_unstable();
        if !MEMBERS.contains(&members.len()) || !members.is_sorted_by(|a, b| a < b) {
            return Err(Error::usage(format!(
                "a cohort must have from {} to {} different members",
                MEMBERS.start(),
                MEMBERS.end()
            )));
        }
        let fields = object.texts("fields")?.filter(|fields| (1..=limits::FIELDS).contains(&fields.len()));
        let fields =
            fields.ok_or_else(|| Error::usage(format!("a cohort must have from 1 to {} fields", limits::FIELDS)))?;
        let stats = object
            .texts("stats")?
            .unwrap_or_default()
            .iter()
            .map(|name| name.parse())
            .collect::<Result<Vec<Statistic>>>()?;
        if let Some(statistic) = stats.iter().find(|statistic| !statistic.needs_moments()) {
            return Err(Error::usage(format!("a cohort cannot have {statistic}, which is one member's value")));
        }

        let zone = object.text("timezone")?.filter(|zone| zone != "UTC").unwrap_or_default();
        let cut = Cut::new(&object.required("resolution")?, &zone, WindowLength::new(Duration::from_secs(1))?)?;
        let grace = object
            .duration("grace")?
            .map_or(DEFAULT_GRACE_SECONDS, |grace| grace.as_secs().try_into().unwrap_or(u32::MAX));
        object.required("from")?;
        let (from, has_squares) =
            (cut.ceil(object.time("from")?.unwrap_or(Timestamp(0))), stats.iter().any(|s| s.needs_squares()));

        let mut terms = Format::COHORT.begin();
        terms.put_list([&name, &cut.name].into_iter().chain(&fields).collect::<Vec<_>>(), |out, text| {
            out.put_bytes(text.as_bytes())
        });
        terms.put_list(&members, |out, member| out.extend(member.0));
        terms.extend(analyst.0);
        terms.put_signed(from.0);
        terms.push(has_squares.into());
        let (id, resolution) = (hash(Label::COHORT, &[&terms]), Arc::new(Resolution { cut, grace, by: None }));
        Ok(Self { text: text.to_owned(), id, name, analyst, members, fields, resolution, from, has_squares })
    }
}

impl std::fmt::Debug for Cohort {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Cohort").field("name", &self.name).field("id", &hex::encode(self.id)).finish_non_exhaustive()
    }
}
