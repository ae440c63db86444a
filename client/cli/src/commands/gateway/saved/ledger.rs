//! What a gateway has last saved or restored of each of its parts.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::shelf::{Entry, digest};
use crate::commands::gateway::folder::{Folder, file_error};
use crate::error::Result;

const FILE: &str = "saved.json";
pub const OVERTAKEN: &str = "another gateway has just saved its own changes";

/// Whether a fault ends by itself, with some transaction.
pub fn is_passing(fault: &str) -> bool {
    ["ERROR:  canceling statement due to", "ERROR:  deadlock detected"].iter().any(|words| fault.contains(words))
        || fault.ends_with(" has just been changed here")
        || fault == OVERTAKEN
}

/// A part when the gateway and the store last agreed on it.
#[derive(Serialize, Deserialize, Clone, Default, PartialEq)]
pub struct Agreed {
    /// Of what the gateway had, if it had the part.
    pub fingerprint: Option<String>,
    /// Of the store's entry.
    pub version: String,
}

/// The folder's own version covers its format.
#[derive(Serialize, Deserialize, Clone, Default, PartialEq)]
pub struct Ledger {
    /// The gateway that wrote this, as its server calls itself.
    pub gateway: Option<String>,
    pub group: Option<String>,
    /// The id of the table that it has saved to. Another store or identity has another.
    pub shelf: Option<[u8; 32]>,
    /// Set until a new gateway has taken in what is saved.
    pub is_joining: bool,
    /// Set while it shares nothing with its group, for a fault of all parts.
    pub is_apart: bool,
    pub parts: BTreeMap<String, Agreed>,
    /// The origin of each table that was made after another gateway's, by its id here.
    pub twins: BTreeMap<u32, String>,
    /// Why parts are not saved or restored, by their names.
    pub faults: BTreeMap<String, String>,
}

impl Ledger {
    pub fn read(folder: &Folder) -> Result<Self> {
        let parse = |text: String| serde_json::from_str(&text).map_err(|cause| file_error(&folder.join(FILE), cause));
        folder.read_if_there(FILE)?.map_or(Ok(Self::default()), parse)
    }

    /// Whether the gateway has yet to take in this entry of a part.
    pub fn lacks(&self, part: &str, entry: &Entry) -> bool {
        self.parts.get(part).is_none_or(|agreed| agreed.version != entry.version())
    }

    /// The parts that only wait for a transaction.
    pub fn held_up(&self) -> impl Iterator<Item = &String> {
        self.faults.iter().filter(|(_, fault)| is_passing(fault)).map(|(part, _)| part)
    }

    /// Whether `body` is what was last agreed on.
    pub fn had(&self, part: &str, body: Option<&str>) -> bool {
        self.parts.get(part).is_some_and(|agreed| agreed.version.ends_with(&digest(body)))
    }

    pub fn write(&self, folder: &Folder) -> Result<()> {
        folder.write(FILE, &serde_json::json!(self).to_string()).map(drop)
    }
}
