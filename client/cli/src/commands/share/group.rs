//! `timecrypt group`

use timecrypt::{Access, Client, PublicKey, Table};

use super::{AddRoles, Confirm, explain_revocation, parse_key};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::output::{Format, Line, Printer, Sort};
use crate::terminal::{note, quoted};

#[derive(clap::Subcommand)]
pub enum Group {
    /// Add members to a group, which is created if it is new, and give them all its views
    Add {
        /// The group's name
        #[arg(value_name = "GROUP")]
        name: String,
        /// What `timecrypt whoami` prints for each member. Get it from them, never from the store
        #[arg(value_name = "PUBLIC_KEY")]
        members: Vec<String>,
        #[command(flatten)]
        roles: AddRoles,
        #[command(flatten)]
        confirm: Confirm,
    },
    /// Remove members from a group, and revoke all its views from them
    Remove {
        /// The group's name
        #[arg(value_name = "GROUP")]
        name: String,
        /// The members, as `timecrypt group list` prints them
        #[arg(value_name = "PUBLIC_KEY", required = true)]
        members: Vec<String>,
    },
    /// List this identity's groups and their members
    List {
        /// How to print the list
        #[arg(long, default_value = "table")]
        format: Format,
    },
    /// Forget which versions of a group were seen, and believe the store anew
    Forget {
        /// The group's name
        #[arg(value_name = "GROUP")]
        name: String,
    },
}

fn parse_keys(texts: &[String]) -> Result<Vec<PublicKey>> {
    texts.iter().map(|text| parse_key(text)).collect()
}

/// This identity's tables with a view that is granted to the group.
fn tables_of(client: &Client, group: &String) -> Result<Vec<Table>> {
    let mut found = Vec::new();
    for table in client.open_tables()?.into_iter().flatten().filter(Table::is_own) {
        if table.known_views()?.iter().any(|view| view.groups.contains(group)) {
            found.push(table);
        }
    }
    Ok(found)
}

impl Group {
    pub fn run(self, context: &Context) -> Result<()> {
        let client = context.client()?;
        match self {
            Self::Add { name, members, roles, confirm } => {
                client.join_group(&name, &parse_keys(&members)?, confirm.leaks())?.iter().for_each(note);
                #[cfg(feature = "public-key")]
                crate::commands::column::explain_arrival(&client, &name)?;
                let tables = tables_of(&client, &name)?;
                if tables.is_empty() && !roles.roles.is_empty() {
                    note("the group has no view yet, so no role got access; give --role to `timecrypt view grant`");
                }
                tables.iter().try_for_each(|table| roles.apply(table, Access::Read))
            }
            Self::Remove { name, members } => {
                let (members, before) = (parse_keys(&members)?, client.group(&name)?.members);
                // Also for one who has left, since an earlier removal may have stopped half way.
                client.leave_group(&name, &members)?;
                if members.iter().any(|member| before.contains(member)) {
                    for table in tables_of(&client, &name)? {
                        explain_revocation("through this group, a removed member", table.name());
                    }
                    #[cfg(feature = "public-key")]
                    crate::commands::column::explain_departure(&client, &name)?;
                }
                members.iter().find(|member| !before.contains(member)).map_or(Ok(()), |stranger| {
                    Err(Error::failed(format!("the group {} has no member {stranger}", quoted(&name)))
                        .detail("Any other member that was named has been removed."))
                })
            }
            Self::List { format } => list(&client, format),
            Self::Forget { name } => Ok(client.forget_group(&name)?),
        }
    }
}

fn list(client: &Client, format: Format) -> Result<()> {
    let names = ["name", "version", "member"];
    let (mut printer, mut line) = (Printer::new(format, names.map(String::from).into(), false), Line::default());
    for group in client.groups()? {
        let members = group.members.iter().map(|member| Some(member.to_string()));
        for member in members.chain(group.members.is_empty().then_some(None)) {
            line.push(Sort::Text, &group.name);
            line.push(Sort::Number, &group.version.to_string());
            line.push_optional(member.as_deref());
            printer.row(&mut line)?;
        }
    }
    printer.finish()
}
