//! The right to change a group's definitions, which is a lock in the store.
//!
//! A store that gives it to two gateways gains nothing: what they save is checked against each other anyway.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use openssl::hash::MessageDigest;
use openssl::pkey::PKey;
use openssl::sign::Signer;
use timecrypt::Client;

use crate::error::{Error, Result};

/// The store takes the lock from a gateway that is silent for this long.
const LEASE: Duration = Duration::from_secs(15);
const PATIENCE: Duration = Duration::from_secs(20);
const RENEWAL: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(25);

/// Ends when it is dropped. The default is for a gateway that shares nothing.
#[derive(Default)]
pub struct Turn(Option<(Sender<()>, JoinHandle<()>)>);

/// The group's name is a tag's value, so the store must not be able to guess it.
fn number(client: &Client, group: &str) -> Result<i64> {
    let secret = client.home().secret()?;
    let mac = PKey::hmac(&secret).and_then(|key| {
        Signer::new(MessageDigest::sha256(), &key)?.sign_oneshot_to_vec(format!("timecrypt turn {group}").as_bytes())
    });
    let mac = mac.map_err(|cause| Error::failed(format!("cannot name the gateways' lock: {cause}")))?;
    Ok(mac.iter().take(8).fold(0, |number, &byte| number << 8 | i64::from(byte)))
}

impl Turn {
    /// `None` if another gateway keeps it for too long.
    pub fn take(client: &Client, group: &str) -> Result<Option<Self>> {
        let (mut try_lock, began) = (client.lock_of_gateways(number(client, group)?, LEASE), Instant::now());
        while !try_lock()? {
            if began.elapsed() > PATIENCE {
                return Ok(None);
            }
            std::thread::sleep(TICK);
        }
        let (owner, ended) = channel();
        let renewing = std::thread::spawn(move || {
            while ended.recv_timeout(RENEWAL) == Err(RecvTimeoutError::Timeout) && try_lock().unwrap_or(false) {}
        });
        Ok(Some(Self(Some((owner, renewing)))))
    }

    pub fn is_lost(&self) -> bool {
        self.0.as_ref().is_some_and(|(_, renewing)| renewing.is_finished())
    }
}
