//! `timecrypt view`

use std::path::PathBuf;

use timecrypt::{Access, Grantee, Policy, Table};

use super::{AddRoles, Confirm, RemoveRoles, Whom, explain_revocation};
use crate::context::{Context, with_tables};
use crate::error::{Error, Result};
use crate::input::read_text;
use crate::output::{Format, Line, Printer, Sort, print};
use crate::terminal::{note, printable, quoted, say};

#[derive(clap::Subcommand)]
pub enum View {
    /// Create a view from a policy
    #[command(after_help = POLICY_HELP)]
    Create {
        /// A file with the policy in JSON; - is standard input
        policy: PathBuf,
    },
    /// Give a view's keys to a reader or a group
    Grant {
        /// The view's name
        view: String,
        #[command(flatten)]
        whom: Whom,
        #[command(flatten)]
        roles: AddRoles,
        #[command(flatten)]
        confirm: Confirm,
    },
    /// Take a view from a reader or a group, for what is written from now on
    Revoke {
        /// The view's name
        view: String,
        #[command(flatten)]
        whom: Whom,
        #[command(flatten)]
        roles: RemoveRoles,
    },
    /// List the views that this identity has made or holds
    List {
        /// How to print the list
        #[arg(long, default_value = "table")]
        format: Format,
    },
    /// Show what a view allows, and who has or had it
    Show {
        /// The view's name
        view: String,
    },
    /// Revoke a view from all its readers, and free its name
    Drop {
        /// The view's name
        view: String,
    },
}

const POLICY_HELP: &str = r#"All but "name" and "table" can be left out, which means everything, points included:

  {"name": "doctor", "table": "heart", "where": {"patient": ["p1"]}, "fields": ["bpm"], "by": ["device"],
   "from": "2025-01-01", "to": "2025-03-01", "resolution": "1h", "stats": ["count", "avg"],
   "timezone": "UTC", "grace": "5m"}

With "fields" or "by", the reader learns only the tags in "where" and "by". With a resolution as well,
it gets the totals over all other tags."#;

impl View {
    pub fn run(self, context: &Context) -> Result<()> {
        let client = context.client()?;
        match self {
            Self::Create { policy } => {
                let policy: Policy = read_text(&policy)?.parse()?;
                client.create_view(&policy)?.iter().for_each(note);
                say(printable(&format!("created the view {}", quoted(&policy.name))));
                Ok(())
            }
            Self::Grant { view, whom, roles, confirm } => {
                let (grantee, table) = (whom.grantee()?, client.table_of_view(&view)?);
                table.grant(&view, &grantee, confirm.leaks())?.iter().for_each(note);
                roles.apply(&table, Access::Read)
            }
            Self::Revoke { view, whom, roles } => {
                let (grantee, table) = (whom.grantee()?, client.table_of_view(&view)?);
                let remaining = table.revoke(&view, &grantee)?;
                match grantee {
                    _ if !remaining.is_empty() => remaining.iter().for_each(|how| note(format!("{how}, and keeps it"))),
                    Grantee::Key(_) => explain_revocation("with this view, the reader", table.name()),
                    Grantee::Group(_) => explain_revocation("through this grant, a member", table.name()),
                }
                roles.apply(&table)
            }
            Self::List { format } => with_tables(&client, |tables| list(tables, format)),
            Self::Show { view } => with_tables(&client, |tables| show(tables, &view)),
            Self::Drop { view } => {
                let table = client.table_of_view(&view)?;
                table.drop_view(&view)?;
                explain_revocation("with this view, a reader", table.name());
                Ok(())
            }
        }
    }
}

fn views(tables: &[Table]) -> Result<Vec<timecrypt::View>> {
    Ok(tables.iter().map(Table::known_views).collect::<timecrypt::Result<Vec<_>>>()?.concat())
}

fn list(tables: &[Table], format: Format) -> Result<()> {
    let names = ["name", "table", "where", "streams", "fields", "from", "to", "resolution", "stats", "readers", "tags"];
    let (mut printer, mut line) = (Printer::new(format, names.map(String::from).into(), false), Line::default());
    for view in views(tables)? {
        for cell in [&view.name, &view.table, &view.filter.to_string()] {
            line.push(Sort::Text, cell);
        }
        line.push(Sort::Number, &view.streams.to_string());
        match &view.fields {
            Some(fields) => line.push_names(fields, format),
            None => line.push(Sort::Null, ""),
        }
        for bound in [view.from, view.to] {
            line.push_optional(bound.map(|time| time.to_string()).as_deref());
        }
        line.push_optional(view.resolution.as_deref());
        line.push_names(if view.resolution.is_some() { &view.stats[..] } else { &["points"] }, format);
        let present = view.grants.iter().filter(|grant| !grant.is_revoked);
        let readers: std::collections::BTreeSet<_> = present.map(|grant| grant.reader).collect();
        line.push(Sort::Number, &readers.len().to_string());
        match &view.tags {
            Some(tags) => line.push_names(tags, format),
            None => line.push(Sort::Null, ""),
        }
        printer.row(&mut line)?;
    }
    printer.finish()
}

/// Views of several owners can have one name.
fn show(tables: &[Table], name: &str) -> Result<()> {
    let describe = |view: timecrypt::View| {
        let mut lines = vec![
            ("view", view.name),
            ("table", view.table),
            ("streams", format!("{} ({} now)", view.filter, view.streams)),
            ("allows", view.summary),
        ];
        lines.extend(view.groups.into_iter().map(|group| ("group", group)));
        lines.extend(view.grants.iter().map(|grant| {
            let through = grant.group.as_ref().map(|group| format!(" (through {group})")).unwrap_or_default();
            (if grant.is_revoked { "revoked" } else { "reader" }, format!("{}{through}", grant.reader))
        }));
        lines.iter().map(|(label, text)| format!("{label:9}{}", printable(text))).collect::<Vec<_>>().join("\n")
    };
    let shown: Vec<_> = views(tables)?.into_iter().filter(|view| view.name == name).map(describe).collect();
    if shown.is_empty() {
        let hint = "`timecrypt view list` lists the views.";
        return Err(Error::failed(format!("there is no view {}", quoted(name))).hint(hint));
    }
    print(shown.join("\n\n"))
}
