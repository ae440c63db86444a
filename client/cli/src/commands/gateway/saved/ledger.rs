//! What a gateway has last saved or restored of each of its parts.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::commands::gateway::folder::{Folder, file_error};
use crate::error::Result;

const FILE: &str = "saved.json";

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
    pub parts: BTreeMap<String, Agreed>,
    /// Why parts are not saved or restored, by their names.
    pub faults: BTreeMap<String, String>,
}

impl Ledger {
    pub fn read(folder: &Folder) -> Result<Self> {
        let parse = |text: String| serde_json::from_str(&text).map_err(|cause| file_error(&folder.join(FILE), cause));
        folder.read_if_there(FILE)?.map_or(Ok(Self::default()), parse)
    }

    pub fn write(&self, folder: &Folder) -> Result<()> {
        folder.write(FILE, &serde_json::json!(self).to_string()).map(drop)
    }
}
