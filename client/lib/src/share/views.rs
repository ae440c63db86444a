//! Creating, granting and revoking views.

use super::members;
use super::policy::Policy;
use crate::groups::Grantee;
use crate::handle::Table;
use crate::handle::client::Client;
use std::collections::BTreeSet;
use timecrypt_core::fact::{self, Fact, Opens, Terms, ViewTerms};
use timecrypt_core::ids::ColumnId;
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::data::buckets::{Cut, describe_seconds};
use timecrypt_seal::data::tally::Statistic;
use timecrypt_seal::data::time::{Timestamp, intersect};
use timecrypt_seal::directory::Directory;
use timecrypt_seal::directory::amendment::Amendment;
use timecrypt_seal::directory::leaks::{self, Leaks};
use timecrypt_seal::directory::ledger::Holder;
use timecrypt_seal::directory::terms::{Filter, statistics, times};
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::schema::{Definition, Role, check_name};

pub const DEFAULT_GRACE_SECONDS: u32 = 300;

/// A reader who has or had a view.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grant {
    /// The reader.
    pub reader: PublicKey,
    /// The group through which it has the view.
    pub group: Option<String>,
    /// If so, it gets no new keys, and may have kept those of what was written before.
    pub is_revoked: bool,
}

/// A view as it was signed.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct View {
    /// Its name.
    pub name: String,
    /// Its table.
    pub table: String,
    /// Which streams it is for.
    pub filter: Filter,
    /// How many it holds now.
    pub streams: u64,
    /// Its fields; `None` for all.
    pub fields: Option<Vec<String>>,
    /// The only tags that its reader learns; `None` for all.
    pub tags: Option<Vec<String>>,
    /// Its first time.
    pub from: Option<Timestamp>,
    /// Its end.
    pub to: Option<Timestamp>,
    /// Its finest buckets, such as `1h` or `1d in Europe/Berlin`; `None` if it has the points.
    pub resolution: Option<String>,
    /// All statistics that its keys open, with `points` first if it has those.
    pub stats: Vec<&'static str>,
    /// Whether it opens the number of rows, beside the count of each field.
    pub counts_rows: bool,
    /// The groups that it is granted to.
    pub groups: Vec<String>,
    /// Its readers.
    pub grants: Vec<Grant>,
    /// What it allows, in words.
    pub summary: String,
}

fn opens(policy: &Policy) -> Result<Opens> {
    let Some(stats) = &policy.stats else {
        return Ok(if policy.resolution.is_some() { Opens::STATISTICS } else { Opens::ALL });
    };
    let opens = stats.iter().try_fold(Opens::default(), |opens, name| {
        match name.as_str() {
            "histogram" => return Ok(opens.with(Opens::HISTOGRAMS)),
            "filters" => return Ok(opens.with(Opens::FILTERS).with(Opens::TOTALS)),
            "trend" | "slope" | "intercept" | "r2" => {
                return Ok(opens.with(Opens::TRENDS).with(Opens::TOTALS).with(Opens::SQUARES));
            }
            _ => {}
        }
        Ok::<_, Error>(opens.with(match (name != "points").then(|| name.parse()).transpose()? {
            None if policy.resolution.is_some() => {
                return Err(Error::usage("a view with a resolution cannot have points"));
            }
            None => Opens::ALL,
            Some(Statistic::Count) => Opens::TOTALS.with(Opens::ROWS),
            Some(Statistic::DurationIn) => Opens::COURSES.with(Opens::FILTERS),
            Some(statistic) if statistic.is_of_course() => Opens::COURSES,
            Some(statistic) if statistic.is_of_sketch() => Opens::SKETCHES,
            Some(statistic) if statistic.needs_squares() => Opens::TOTALS.with(Opens::SQUARES),
            Some(statistic) if statistic.needs_moments() => Opens::TOTALS,
            Some(_) => Opens::EXTREMES,
        }))
    })?;
    if stats.is_empty() { Err(Error::usage("the view would be empty: it has no statistics")) } else { Ok(opens) }
}

fn fields(policy: &Policy, opens: Opens, definition: &Definition) -> Result<Option<Vec<ColumnId>>> {
    let Some(names) = &policy.fields else { return Ok(None) };
    let mut ids = Vec::new();
    for name in names {
        let attribute = definition.attribute_as(name, false).map_err(|error| match error.kind() {
            ErrorKind::Usage => error.with_hint("A policy lists the tags that it shows under \"by\"."),
            _ => error,
        })?;
        if !attribute.has_digests() && !opens.has(Opens::POINTS) {
            return Err(Error::usage(format!(
                "{name:?} is of type {}, and can be shared only with its points",
                attribute.column.kind
            )));
        }
        ids.extend((attribute.column.role == Role::Field).then_some(attribute.id));
    }
    ids.sort_unstable();
    ids.dedup();
    if ids.is_empty() { Err(Error::usage("the view would be empty: it has no fields")) } else { Ok(Some(ids)) }
}

fn tags(policy: &Policy, definition: &Definition) -> Result<Option<Vec<ColumnId>>> {
    let names = policy.filter.tags().map(|(name, _)| name).chain(policy.by.iter().flatten().map(String::as_str));
    let ids = names.map(|name| Ok(definition.attribute_as(name, true)?.id)).collect::<Result<BTreeSet<_>>>()?;
    Ok((policy.fields.is_some() || policy.by.is_some()).then(|| ids.into_iter().collect()))
}

/// The number of the policy's resolution, which is defined if it is new.
fn resolution(amendment: &mut Amendment, policy: &Policy, notes: &mut Vec<String>) -> Result<Option<u32>> {
    let Some(every) = policy.resolution.clone() else { return Ok(None) };
    let zone = policy.timezone.clone().filter(|zone| zone != "UTC").unwrap_or_default();
    let cut = Cut::new(&every, &zone, amendment.directory.definition()?.window)?;
    let grace = policy.grace.map(|grace| u32::try_from(grace.as_secs())).transpose();
    let grace = grace.map_err(|_| Error::usage("the grace period is too long"))?;
    let (known, by) = (&amendment.directory.ledger.resolutions, tags(policy, amendment.directory.definition()?)?);
    let number =
        known.iter().position(|known| known.cut.buckets == cut.buckets && known.by == by).unwrap_or(known.len());
    match known.get(number) {
        Some(known) if grace.is_some_and(|grace| grace != known.grace) => {
            notes.push(format!(
                "the table's buckets of {} keep their grace period of {}",
                cut.name,
                describe_seconds(known.grace.into())
            ));
        }
        Some(_) => {}
        None => amendment.add(Fact::Resolution { every, zone, grace: grace.unwrap_or(DEFAULT_GRACE_SECONDS), by })?,
    }
    Ok(Some(number as u32))
}

fn implied(policy: &Policy, opens: Opens) -> Option<String> {
    let asked = policy.stats.as_ref().filter(|_| !opens.has(Opens::POINTS))?;
    let mut more = statistics(opens);
    more.retain(|name| !asked.iter().any(|asked| asked.eq_ignore_ascii_case(name)));
    (!more.is_empty()).then(|| format!("the keys for {} also open {}", asked.join(", "), more.join(", ")))
}

fn create(amendment: &mut Amendment, policy: &Policy) -> Result<Vec<String>> {
    let (definition, opens, mut notes) = (amendment.directory.definition()?.clone(), opens(policy)?, Vec::new());
    let (filter, resolution) = (policy.filter.checked(&definition)?, resolution(amendment, policy, &mut notes)?);
    let mut view = ViewTerms {
        name: policy.name.clone(),
        fields: fields(policy, opens, &definition)?,
        tags: tags(policy, &definition)?,
        times: 0..0,
        resolution,
        opens,
    };

    let (cut, all) = (amendment.directory.cut(&view)?, Timestamp::STORABLE);
    let asked = intersect(&(policy.from.unwrap_or(all.start)..policy.to.unwrap_or(all.end)), &all);
    let (whole, unit) = (cut.within(&asked), if resolution.is_some() { "bucket" } else { "window" });
    if whole.is_empty() {
        return Err(Error::usage(format!("the view would be empty: its range holds no whole {unit} of {}", cut.name)));
    }
    view.times = whole.start.0..whole.end.0;
    for (key, asked, whole) in [("from", asked.start, whole.start), ("to", asked.end, whole.end)] {
        notes.extend(
            (asked != whole)
                .then(|| format!("{key:?} is rounded inward to {whole}, the border of a {unit} of {}", cut.name)),
        );
    }
    notes.extend(implied(policy, opens));
    if resolution.is_none() && !opens.has(Opens::POINTS) {
        notes.push(
            "without a resolution it opens the statistics of each write to each window, which may be of one row".into(),
        );
    }
    if !amendment.directory.streams.iter().any(|stream| filter.matches(stream)) {
        notes.push("no stream matches it yet".into());
    }

    match amendment.directory.view(&policy.name) {
        Some((holder, known)) if *known == view && amendment.directory.filter(holder)? == filter => {}
        Some(_) => return Err(exists(&policy.name)),
        None => drop(amendment.add_holder(Terms::View(view), &filter)?),
    }
    Ok(notes)
}

fn exists(name: &str) -> Error {
    Error::new(ErrorKind::AlreadyExists, format!("there is a view {name:?} already"))
        .with_hint("A view cannot be changed. Drop it, or use another name.")
}

fn missing(name: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no view {name:?}"))
        .with_hint("`timecrypt view list` lists the views.")
}

fn grants(directory: &Directory, holder: &Holder) -> Vec<Grant> {
    let grant = |reader: PublicKey, group: Option<&String>, is_revoked: bool| Grant {
        reader,
        group: group.cloned(),
        is_revoked,
    };
    let mut grants = Vec::new();
    for grantee in &holder.grantees {
        match grantee {
            fact::Grantee::Key(key) => grants.push(grant(PublicKey(*key), None, false)),
            fact::Grantee::Group(name) => {
                let members = directory.ledger.groups.get(name).into_iter().flat_map(|members| &members.keys);
                grants.extend(members.map(|member| grant(*member, Some(name), false)));
            }
        }
    }
    let present = directory.ledger.recipients(holder);
    let former = directory.ledger.former.iter().filter(|former| former.view.as_ref() == holder.view());
    let earlier = former.flat_map(|former| former.keys.iter().copied().map(PublicKey));
    let revoked: std::collections::BTreeSet<_> = holder.delivered.keys().copied().chain(earlier).collect();
    grants.extend((&revoked - &present).into_iter().map(|key| grant(key, None, true)));
    grants
}

impl Table {
    /// Creates a view, with its tokens and, for a resolution, the envelopes of the past. Gives what
    /// the owner should be told, such as how its bounds were rounded. Creating the same view again
    /// changes nothing.
    pub fn create_view(&self, policy: &Policy) -> Result<Vec<String>> {
        self.check_own("create a view of it")?;
        check_name("view", &policy.name)?;
        if policy.table != self.name() {
            return Err(Error::usage(format!("the policy is for the table {:?}", policy.table)));
        }
        self.refresh()?;
        let is_named = |name: &str| {
            [&policy.fields, &policy.by].into_iter().flatten().flatten().any(|listed| listed == name)
                || policy.filter.tags().any(|(tag, _)| tag == name)
        };
        self.add_columns(&self.columns().into_iter().filter(|column| is_named(&column.name)).collect::<Vec<_>>())?;
        self.amend("create a view of it", |amendment| create(amendment, policy))
    }

    /// The views that the owner has made or, for another identity, those that it holds.
    pub fn views(&self) -> Result<Vec<View>> {
        self.refresh().and_then(|()| self.known_views())
    }

    /// Like [`Self::views`], as of the last exchange with the store.
    pub fn known_views(&self) -> Result<Vec<View>> {
        let directory = self.state().directory;
        let holders = if self.is_own() { directory.ledger.holders().collect() } else { directory.own_holders() };
        let describe = |(holder, view): (&Holder, &ViewTerms)| {
            let group = |grantee: &fact::Grantee| {
                if let fact::Grantee::Group(name) = grantee { Some(name.clone()) } else { None }
            };
            Ok(View {
                name: view.name.clone(),
                table: self.name().to_owned(),
                filter: directory.filter(holder)?,
                streams: holder.held.len() as u64,
                fields: directory.names(view.fields.as_deref())?,
                tags: directory.names(view.tags.as_deref())?,
                from: Some(times(view).start).filter(|from| *from > Timestamp::STORABLE.start),
                to: Some(times(view).end).filter(|to| *to < Timestamp::STORABLE.end),
                resolution: Some(directory.cut(view)?.name).filter(|_| !view.opens.has(Opens::POINTS)),
                stats: statistics(view.opens),
                counts_rows: view.opens.has(Opens::ROWS),
                groups: holder.grantees.iter().filter_map(group).collect(),
                grants: grants(&directory, holder),
                summary: directory.describe(view)?,
            })
        };
        let live = holders.into_iter().filter(|holder| holder.is_live());
        live.filter_map(|holder| Some((&**holder, holder.view()?))).map(describe).collect()
    }

    /// Those of [`Self::columns`] of which this identity can read anything.
    pub fn readable_columns(&self) -> Vec<timecrypt_seal::schema::Column> {
        let state = self.state();
        let holders = state.directory.own_holders();
        let is_readable = |attribute: &&timecrypt_seal::schema::Attribute| {
            let has = |view: &ViewTerms| match attribute.column.role {
                Role::Tag => view.shows(attribute.id),
                _ => {
                    view.fields.as_ref().is_none_or(|ids| ids.contains(&attribute.id))
                        && (attribute.has_digests() || view.opens.has(Opens::POINTS))
                }
            };
            self.is_own()
                || attribute.column.role == Role::Time
                || holders.iter().any(|holder| holder.view().is_none_or(has))
        };
        state.definition.live().filter(is_readable).map(|attribute| attribute.column.clone()).collect()
    }

    /// Gives a view's keys to a reader or a group. Gives what the owner should be told: all that the
    /// view opens, and any leak that was accepted.
    ///
    /// The keys do not open rows that were deleted before. For that, it may first write the rows beside those again.
    pub fn grant(&self, view: &str, grantee: &Grantee, leaks: Leaks) -> Result<Vec<String>> {
        self.check_own("grant its views")?;
        let (grantee, group) = match grantee {
            Grantee::Group(name) => (grantee.clone(), Some(self.client().group(name)?)),
            Grantee::Key(key) if self.state().directory.owners.has(*key) => {
                return Err(Error::usage("that is the owner's own key"));
            }
            Grantee::Key(key) => (Grantee::Key(self.client().present_key(*key)?), None),
        };
        let is_new = |holder: &Holder| {
            holder.view().is_some_and(|terms| terms.name == view) && !holder.grantees.contains(&grantee.to_fact())
        };
        let buried = self.bury_deleted(is_new, leaks)?;
        self.amend("grant its views", |amendment| {
            let before = amendment.directory.clone();
            let (holder, terms) = before.view(view).ok_or_else(|| missing(view))?;
            group.iter().try_for_each(|group| members::adopt(amendment, group))?;
            if !holder.grantees.contains(&grantee.to_fact()) {
                amendment.add(Fact::Grant { holder: holder.number, grantee: grantee.to_fact(), is_granted: true })?;
            }
            group.iter().try_for_each(|group| members::follow(amendment, group))?;
            let opened = format!("view {view:?} opens {}", before.describe(terms)?);
            Ok([opened].into_iter().chain(leaks::check(amendment, leaks)?).chain(buried.clone()).collect())
        })
    }

    /// Takes a view from a reader or a group, and moves its streams to a new generation. The reader
    /// may still hold the keys of what was written before, until [`Self::rekey`], and any copy of it.
    /// Gives what the owner should be told.
    pub fn revoke(&self, view: &str, grantee: &Grantee) -> Result<Vec<String>> {
        let mut has_tried = false;
        self.amend("revoke its views", |amendment| {
            let before = amendment.directory.clone();
            let (holder, _) = before.view(view).ok_or_else(|| missing(view))?;
            let groups = grants(&before, holder).into_iter().filter(|grant| *grantee == Grantee::Key(grant.reader));
            let groups: Vec<_> = groups.filter_map(|grant| grant.group).collect();
            let through = (!groups.is_empty())
                .then(|| format!("the reader has the view through the group {}", groups.join(" and ")));
            if holder.grantees.contains(&grantee.to_fact()) {
                amendment.add(Fact::Grant { holder: holder.number, grantee: grantee.to_fact(), is_granted: false })?;
            } else if !has_tried && !matches!(grantee, Grantee::Key(key) if self.has_strayed_to(amendment, *key)?) {
                let error =
                    Error::new(ErrorKind::NotFound, format!("view {view:?} is not granted to that reader or group"));
                return Err(through.iter().fold(error, |error, how| error.with_hint(format!("But {how}."))));
            }
            has_tried = true;
            Ok(through.into_iter().collect())
        })
    }

    /// Revokes a view from all its readers, and frees its name.
    pub fn drop_view(&self, view: &str) -> Result<()> {
        let mut has_tried = false;
        self.amend("drop its views", |amendment| {
            match (
                amendment.directory.view(view).map(|(holder, _)| holder.number),
                std::mem::replace(&mut has_tried, true),
            ) {
                (Some(holder), _) => amendment.add(Fact::End { holder }),
                (None, true) => Ok(()),
                (None, false) => Err(missing(view)),
            }
        })
    }
}

impl Client {
    /// Like [`Table::create_view`], and keeps names unique among all tables of this identity.
    pub fn create_view(&self, policy: &Policy) -> Result<Vec<String>> {
        let has_it =
            |table: &Table| table.name() != policy.table && table.state().directory.view(&policy.name).is_some();
        if self.own_tables()?.iter().flatten().any(has_it) {
            return Err(exists(&policy.name));
        }
        self.table(&policy.table)?.create_view(policy)
    }

    /// This identity's table that has the view `name`. A table that cannot be opened matters only
    /// if no other has it.
    pub fn table_of_view(&self, name: &str) -> Result<Table> {
        let opened = self.own_tables()?;
        let mut tables = opened.iter().flatten().filter(|table| table.state().directory.view(name).is_some());
        match (tables.next(), tables.next()) {
            (Some(table), None) => Ok(table.clone()),
            (Some(_), Some(_)) => Err(Error::usage(format!("several tables have a view {name:?}"))),
            (None, _) => Err(opened.iter().find_map(|table| table.clone().err()).unwrap_or_else(|| missing(name))),
        }
    }

    /// [`Table::views`] of every table that this identity can read. It fails if any of them does:
    /// [`Self::open_tables`] goes on past one.
    pub fn views(&self) -> Result<Vec<View>> {
        let views = self.open_tables()?.into_iter().map(|table| table?.known_views());
        Ok(views.collect::<Result<Vec<_>>>()?.concat())
    }
}
