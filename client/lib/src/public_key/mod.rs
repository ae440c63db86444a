//! Public-key columns: numbers in ordinary tables, which anyone can encrypt and the store can add up.
//!
//! They give confidentiality only. **Nothing that is decrypted here has been verified**: the store, or
//! anyone with the public key, can make a ciphertext of any number.
//!
//! ```no_run
//! use timecrypt::Client;
//! use timecrypt::public_key::{Decryptor, EncryptionKey, NumberType, Scheme};
//!
//! let client = Client::from_environment()?;
//! let published = client.create_column_key("amounts", Scheme::Shareable)?.encryption_key().to_string();
//!
//! // A writer needs no identity. The text goes into a column of the type timecrypt.shareable.
//! let key: EncryptionKey = published.parse()?;
//! let text = key.encrypt("12.50", NumberType::Numeric(2))?.to_string();
//!
//! // The same opens what `SELECT timecrypt.sum(amount)` gives.
//! println!("{}", Decryptor::new(&client).decrypt(&text.parse()?)?);
//! # Ok::<(), timecrypt::Error>(())
//! ```

mod decrypt;
mod encrypt;
pub(crate) mod record;
pub(crate) mod secret;
mod sharing;

pub use decrypt::{Decryptor, Unverified};
pub use encrypt::{Ciphertext, EncryptionKey, NumberType, Scheme};
pub use record::ColumnKey;
pub use sharing::{Rekeyed, SqlColumn};
