//! Gets the secret of a locked identity from an AES key that never leaves its PKCS #11 token.

use cryptoki::context::{CInitializeArgs, CInitializeFlags, Pkcs11};
use cryptoki::error::{Error as TokenError, RvError};
use cryptoki::mechanism::Mechanism;
use cryptoki::object::{Attribute, KeyType, ObjectClass};
use cryptoki::session::UserType;
use percent_encoding::percent_decode_str;
use std::collections::BTreeMap;
use std::sync::Mutex;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::sync::lock;
use zeroize::Zeroizing;

const EXAMPLE: &str = "Write it like pkcs11:token=LABEL;object=KEY?module-path=/PATH/module.so&pin-source=/PATH/pin.";

pub const WRONG_PIN: &str = "refuses the PIN";

/// A key on a token, as RFC 7512 writes it.
pub struct Uri {
    module: String,
    token: String,
    object: String,
    pub pin_file: Option<String>,
}

impl Uri {
    pub fn parse(text: &str) -> Result<Self> {
        let wrong = |why: String| Error::usage(format!("the PKCS #11 URI {why}")).with_hint(EXAMPLE);
        let rest = text.strip_prefix("pkcs11:").ok_or_else(|| wrong("does not start with pkcs11:".into()))?;
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
        let mut parts = BTreeMap::new();
        for part in path.split(';').chain(query.split('&')).filter(|part| !part.is_empty()) {
            let (name, value) = part.split_once('=').unwrap_or((part, ""));
            let value = percent_decode_str(value)
                .decode_utf8()
                .map_err(|_| wrong(format!("has a {name} that is not UTF-8")))?;
            parts.insert(name, value.into_owned());
        }
        let pin_file = parts.remove("pin-source").map(|path| path.trim_start_matches("file:").to_owned());
        let mut take = |name: &str| parts.remove(name).ok_or_else(|| wrong(format!("has no {name}")));
        let uri = Self { module: take("module-path")?, token: take("token")?, object: take("object")?, pin_file };
        match parts.keys().next() {
            Some(name) => Err(wrong(format!("has {name}, which is not supported"))),
            None if uri.pin_file.iter().chain([&uri.module]).all(|path| path.starts_with('/')) => Ok(uri),
            None => Err(wrong("has a path that is not absolute".into())),
        }
    }

    fn encrypt(&self, module: &Pkcs11, challenge: &[u8; 32], makes_key: bool, pin: &str) -> Result<Zeroizing<String>> {
        let refusal = |why: String| Error::new(ErrorKind::Local, format!("the token {:?} {why}", self.token));
        let failed = |cause: TokenError| match cause {
            TokenError::Pkcs11(RvError::PinIncorrect, _) => refusal(WRONG_PIN.into()),
            TokenError::Pkcs11(code, function) => refusal(format!("gave {code:?} for {function:?}")),
            cause => refusal(format!("failed: {cause}")),
        };
        let mut slots = module.get_slots_with_token().map_err(failed)?;
        slots.retain(|&slot| module.get_token_info(slot).is_ok_and(|token| token.label() == self.token));
        let [slot] = slots[..] else {
            return Err(refusal(if slots.is_empty() { "is not there" } else { "is there more than once" }.into()));
        };
        let session =
            if makes_key { module.open_rw_session(slot) } else { module.open_ro_session(slot) }.map_err(failed)?;
        match session.login(UserType::User, Some(&pin.into())) {
            Err(TokenError::Pkcs11(RvError::UserAlreadyLoggedIn, _)) => {}
            logged_in => logged_in.map_err(failed)?,
        }
        let name = [
            Attribute::Class(ObjectClass::SECRET_KEY),
            Attribute::KeyType(KeyType::AES),
            Attribute::Label(self.object.clone().into()),
        ];
        let key = match session.find_objects(&name).map_err(failed)?[..] {
            [key] => key,
            [] if makes_key => {
                let guarded = [Attribute::Token, Attribute::Private, Attribute::Sensitive, Attribute::Encrypt]
                    .map(|flag| flag(true));
                let template =
                    [&name[..], &guarded, &[Attribute::Extractable(false), Attribute::ValueLen(32.into())]].concat();
                session.generate_key(&Mechanism::AesKeyGen, &template).map_err(failed)?
            }
            [] => return Err(refusal(format!("has no AES key {:?}", self.object))),
            _ => return Err(refusal(format!("has several AES keys {:?}", self.object))),
        };
        let secret = Zeroizing::new(session.encrypt(&Mechanism::AesCbc([0; 16]), key, challenge).map_err(failed)?);
        Ok(Zeroizing::new(hex::encode(&secret)))
    }

    /// What the key makes of `challenge`. With `makes_key`, a token that lacks the key generates it.
    pub fn secret(&self, challenge: &[u8; 32], makes_key: bool, pin: &str) -> Result<Zeroizing<String>> {
        /// A module is started and ended for the whole process.
        static MODULE: Mutex<()> = Mutex::new(());
        let _alone = lock(&MODULE);
        let failed = |cause| Error::new(ErrorKind::Local, format!("cannot use the module {}: {cause}", self.module));
        let module = Pkcs11::new(&self.module).map_err(failed)?;
        match module.initialize(CInitializeArgs::new(CInitializeFlags::OS_LOCKING_OK)) {
            Err(TokenError::Pkcs11(RvError::CryptokiAlreadyInitialized, _)) => {
                self.encrypt(&module, challenge, makes_key, pin)
            }
            started => {
                started.map_err(failed)?;
                let secret = self.encrypt(&module, challenge, makes_key, pin);
                module.finalize().map_err(failed).and(secret)
            }
        }
    }
}
