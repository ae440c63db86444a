//! What a reader's views allow, from which commands take their defaults. It enforces nothing.

use timecrypt::{Column, Role, Statistic, Table, View};

use crate::error::Result;

/// It has no views for an owner or a writer, who can read everything of their streams.
pub struct Allowance(Vec<View>);

fn has_field(view: &View, field: &str) -> bool {
    view.fields.as_ref().is_none_or(|fields| fields.iter().any(|name| name == field))
}

fn opens(view: &View, statistic: Statistic) -> bool {
    view.stats.contains(&statistic.name().replace("stddev_pop", "stddev").replace("var_pop", "variance").as_str())
}

/// The fields of which this identity can read anything.
pub fn readable_fields(table: &Table) -> Vec<Column> {
    table.readable_columns().into_iter().filter(|column| column.role == Role::Field).collect()
}

impl Allowance {
    pub fn of(table: &Table) -> Result<Self> {
        let views = if table.is_own() { Vec::new() } else { table.views()? };
        Ok(Self(if views.is_empty() || table.writers()?.is_empty() { views } else { Vec::new() }))
    }

    /// Whether any view opens `statistic` of `field`.
    pub fn allows(&self, field: &str, statistic: Statistic) -> bool {
        self.0.is_empty() || self.0.iter().any(|view| has_field(view, field) && opens(view, statistic))
    }

    /// Those of `usual` that all views of `field` open, so that each view has a part in the answer.
    /// If they have none in common, those of the first.
    pub fn statistics(&self, field: &str, usual: &[Statistic]) -> Vec<Statistic> {
        let views: Vec<_> = self.0.iter().filter(|view| has_field(view, field)).collect();
        let shared = |views: &[&View]| -> Vec<_> {
            usual.iter().copied().filter(|&statistic| views.iter().all(|view| opens(view, statistic))).collect()
        };
        Some(shared(&views)).filter(|shared| !shared.is_empty()).unwrap_or_else(|| shared(&views[..1]))
    }

    /// The fields whose points it can read. If there are none, all that it can read, so that the
    /// refusal is about rows and not about a field.
    pub fn fields_with_points(&self, table: &Table) -> Vec<Column> {
        let with_points: Vec<_> = self.0.iter().filter(|view| view.resolution.is_none()).collect();
        let mut fields = readable_fields(table);
        fields.retain(|field| with_points.is_empty() || with_points.iter().any(|view| has_field(view, &field.name)));
        fields
    }

    /// The tags that all views with the points of `fields` show, so that each has a part in the answer.
    pub fn tags_with_points(&self, table: &Table, fields: &[Column]) -> Vec<Column> {
        let has_them =
            |view: &&View| view.resolution.is_none() && fields.iter().all(|field| has_field(view, &field.name));
        let is_shown = |tag: &Column| {
            self.0.iter().filter(has_them).all(|view| view.tags.as_ref().is_none_or(|tags| tags.contains(&tag.name)))
        };
        table.readable_columns().into_iter().filter(|column| column.role == Role::Tag && is_shown(column)).collect()
    }

    /// The length and zone of the coarsest buckets that a view of `fields` is limited to.
    pub fn resolution(&self, fields: &[&str]) -> Option<(&str, Option<&str>)> {
        let views = self.0.iter().filter(|view| fields.iter().any(|field| has_field(view, field)));
        let all = views.filter_map(|view| view.resolution.as_deref()).map(split_resolution);
        // Months and years have no fixed length.
        all.max_by_key(|(length, _)| {
            (length.ends_with('y'), timecrypt::parse_duration(length).unwrap_or(std::time::Duration::MAX))
        })
    }
}

/// The length and the zone of `1d in Europe/Berlin`.
pub fn split_resolution(resolution: &str) -> (&str, Option<&str>) {
    resolution.split_once(" in ").map_or((resolution, None), |(length, zone)| (length, Some(zone)))
}
