//! `timecrypt report`

mod charts;

use std::io::Write;
use std::path::{Path, PathBuf};

use openssl::{base64, sha};
use serde_json::{Value, json};
use timecrypt::{Table, Timestamp, View};

use crate::context::Context;
use crate::error::{Error, Result};
use crate::selection::{Age, Rows};
use crate::terminal::{listed, note, printable, quoted, say};

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");

#[derive(clap::Args)]
pub struct Report {
    /// A view that this identity holds or has made
    view: String,
    /// The page to write. It holds the view's data in the clear
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The view's table, if several have a view of that name
    #[arg(long)]
    table: Option<String>,
    /// The length of the buckets [default: the finest that the view allows and a page can hold]
    #[arg(long, value_name = "LENGTH")]
    every: Option<String>,
    #[command(flatten)]
    rows: Rows,
    #[command(flatten)]
    age: Age,
}

impl Report {
    pub fn run(self, context: &Context) -> Result<()> {
        let (table, view) = self.find(context)?;
        let charts = charts::Charts::read(&self, &table, &view)?;
        charts.notes.iter().for_each(note);
        let data = json!({
            "view": view.name,
            "table": view.table,
            "streams": view.filter.to_string(),
            "allows": view.summary,
            "owner": table.owner().to_string(),
            "verified": Timestamp::now().micros() / 1000,
            "asOf": charts.as_of.map(|time| time.micros() / 1000),
            "zone": charts.zone,
            "every": charts.every,
            "notes": charts.notes,
            "charts": charts.charts,
        });
        save(&self.output, &page(&data))
            .map_err(|error| Error::failed(format!("cannot write {}: {error}", self.output.display())))?;
        say(printable(&format!("wrote {}; whoever has that file can read the data", self.output.display())));
        Ok(())
    }

    /// A table that cannot be opened matters only if no other has the view.
    fn find(&self, context: &Context) -> Result<(Table, View)> {
        let client = context.client()?;
        let opened = self.table.as_ref().map_or_else(|| client.open_tables(), |name| Ok(vec![client.table(name)]))?;
        let mut found = Vec::new();
        for table in opened.iter().flatten() {
            let view = table.known_views()?.into_iter().rfind(|view| view.name == self.view);
            found.extend(view.map(|view| (table.clone(), view)));
        }
        if found.len() > 1 {
            let tables = listed(found.iter().map(|(table, _)| table.name()));
            return Err(Error::usage(format!("the tables {tables} each have a view {}", quoted(&self.view)))
                .hint("Name one with --table."));
        }
        found.pop().ok_or_else(|| {
            let missing = Error::failed(format!("there is no view {}", quoted(&self.view)));
            let failure = opened.into_iter().find_map(|table| table.err());
            failure.map_or(missing.hint("`timecrypt view list` lists the views."), Error::from)
        })
    }
}

/// The data is the only part that varies. The script makes text of it, and the policy lets nothing else run or load.
fn page(data: &Value) -> String {
    let [style, script] = [STYLE, SCRIPT].map(|source| base64::encode_block(&sha::sha256(source.as_bytes())));
    let data = data.to_string().replace('<', "\\u003c");
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; base-uri 'none'; form-action 'none'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Report</title>
<style>{STYLE}</style>
<main><noscript>This page draws its charts with JavaScript, and loads nothing.</noscript></main>
<script type="application/json" id="data">{data}</script>
<script type="module">{SCRIPT}</script>
</html>
"#
    )
}

/// A new file is for its owner alone.
fn save(path: &Path, page: &str) -> std::io::Result<()> {
    use std::os::unix::fs::OpenOptionsExt;
    std::fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?.write_all(page.as_bytes())
}
