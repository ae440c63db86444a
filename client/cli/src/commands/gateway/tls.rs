//! The gateway's certificates: a root that lasts, and under it a short-lived one for its names.
//!
//! The root is saved with the rest of the gateway, so clients verify every gateway of a group by one file.

use std::net::IpAddr;
use std::path::PathBuf;

use openssl::asn1::Asn1Time;
use openssl::bn::{BigNum, MsbOption};
use openssl::ec::{EcGroup, EcKey};
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::{PKey, Private};
use openssl::x509::extension::{
    AuthorityKeyIdentifier, BasicConstraints, ExtendedKeyUsage, KeyUsage, SubjectAlternativeName, SubjectKeyIdentifier,
};
use openssl::x509::{X509, X509Name};
use timecrypt::Timestamp;

use super::folder::{Folder, ROOT, file_error};
use super::settings::Settings;
use crate::error::{Error, Result};

/// Each of these two files has a certificate and its key, so that both are replaced at once.
pub const AUTHORITY: &str = "tls/authority.pem";
const SERVER: &str = "tls/server.pem";

const DAY: i64 = 86_400;
const ROOT_DAYS: i64 = 20 * 365;
const SERVER_DAYS: i64 = 90;
const RENEWAL_DAYS: i64 = 30;
/// One that ends sooner has missed its renewal, whoever does that.
pub const WARNING_SECONDS: i64 = 14 * DAY;

struct Keyed {
    certificate: X509,
    key: PKey<Private>,
}

pub fn now() -> i64 {
    Timestamp::now().micros() / 1_000_000
}

/// The names that clients may use. The first is the one for URLs.
pub fn names(settings: &Settings) -> Vec<String> {
    let is_one = |address: &&String| *address != "*" && !address.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified());
    let machine = whoami::hostname().ok().filter(|name| name.is_ascii());
    let given = settings.names.iter().chain(settings.listen.iter().filter(is_one)).cloned();
    given.chain(machine).chain(["localhost", "127.0.0.1"].map(String::from)).collect()
}

/// Without an `issuer` it is a root.
fn issue(names: &[String], issuer: Option<&Keyed>) -> std::result::Result<Keyed, ErrorStack> {
    let key = PKey::from_ec_key(EcKey::generate(&*EcGroup::from_curve_name(Nid::X9_62_PRIME256V1)?)?)?;
    let (mut builder, mut subject, mut serial) = (X509::builder()?, X509Name::builder()?, BigNum::new()?);
    serial.rand(127, MsbOption::ONE, false)?;
    let name = issuer.map_or(format!("timecrypt root {}", serial.to_hex_str()?), |_| "timecrypt gateway".into());
    subject.append_entry_by_nid(Nid::COMMONNAME, &name)?;
    let (subject, root) = (subject.build(), issuer.map(|issuer| &*issuer.certificate));
    builder.set_version(2)?;
    builder.set_serial_number(&*serial.to_asn1_integer()?)?;
    builder.set_subject_name(&subject)?;
    builder.set_issuer_name(root.map_or(&subject, |root| root.subject_name()))?;
    builder.set_pubkey(&key)?;
    // A client's clock may be behind.
    builder.set_not_before(&*Asn1Time::from_unix(now() - DAY)?)?;
    builder.set_not_after(&*Asn1Time::from_unix(now() + DAY * issuer.map_or(ROOT_DAYS, |_| SERVER_DAYS))?)?;
    builder.append_extension(SubjectKeyIdentifier::new().build(&builder.x509v3_context(root, None))?)?;
    if root.is_none() {
        builder.append_extension(BasicConstraints::new().critical().ca().pathlen(0).build()?)?;
        builder.append_extension(KeyUsage::new().critical().key_cert_sign().build()?)?;
    } else {
        let mut alternatives = SubjectAlternativeName::new();
        for name in names {
            if name.parse::<IpAddr>().is_ok() {
                alternatives.ip(name)
            } else {
                alternatives.dns(name)
            };
        }
        builder.append_extension(alternatives.build(&builder.x509v3_context(root, None))?)?;
        builder
            .append_extension(AuthorityKeyIdentifier::new().keyid(true).build(&builder.x509v3_context(root, None))?)?;
        builder.append_extension(KeyUsage::new().critical().digital_signature().build()?)?;
        builder.append_extension(ExtendedKeyUsage::new().server_auth().build()?)?;
    }
    builder.sign(issuer.map_or(&key, |issuer| &issuer.key), MessageDigest::sha256())?;
    Ok(Keyed { certificate: builder.build(), key })
}

fn failed(cause: ErrorStack) -> Error {
    Error::failed(format!("cannot make a certificate: {cause}"))
}

fn text(pem: std::result::Result<Vec<u8>, ErrorStack>) -> Result<String> {
    Ok(String::from_utf8_lossy(&pem.map_err(failed)?).trim().to_owned())
}

impl Keyed {
    fn read(folder: &Folder, name: &str) -> Result<Option<Self>> {
        let parse = |pem: &[u8]| Ok(Self { certificate: X509::from_pem(pem)?, key: PKey::private_key_from_pem(pem)? });
        let parsed = folder.read_if_there(name)?.map(|pem| parse(pem.as_bytes()));
        parsed.transpose().map_err(|cause: ErrorStack| file_error(&folder.join(name), cause))
    }

    fn write(self, folder: &Folder, name: &str) -> Result<Self> {
        let pem = [text(self.certificate.to_pem())?, text(self.key.private_key_to_pem_pkcs8())?];
        folder.write(name, &pem.join("\n")).map(|_| self)
    }

    fn has_names(&self, names: &[String]) -> bool {
        let Some(known) = self.certificate.subject_alt_names() else { return false };
        let is_it = |(known, name): (&openssl::x509::GeneralNameRef, &String)| match name.parse() {
            Ok(IpAddr::V4(address)) => known.ipaddress() == Some(&address.octets()),
            Ok(IpAddr::V6(address)) => known.ipaddress() == Some(&address.octets()),
            Err(_) => known.dnsname() == Some(name),
        };
        known.len() == names.len() && known.iter().zip(names).all(is_it)
    }
}

fn end_of(certificate: &X509) -> std::result::Result<i64, ErrorStack> {
    let since_epoch = Asn1Time::from_unix(0)?.diff(certificate.not_after())?;
    Ok(i64::from(since_epoch.days) * DAY + i64::from(since_epoch.secs))
}

/// The files of the certificate and of its key.
pub fn files(folder: &Folder, settings: &Settings) -> [PathBuf; 2] {
    [&settings.certificate, &settings.key].map(|given| given.clone().unwrap_or_else(|| folder.join(SERVER)))
}

/// When the certificate ends, in seconds of the Unix epoch.
pub fn end(folder: &Folder, settings: &Settings) -> Result<i64> {
    let [path, _] = files(folder, settings);
    let pem = std::fs::read(&path).map_err(|cause| file_error(&path, cause))?;
    X509::from_pem(&pem)
        .and_then(|certificate| end_of(&certificate))
        .map_err(|_| file_error(&path, "it is no certificate in PEM"))
}

/// Makes what is missing or due, unless the gateway was given a certificate.
pub fn renew(folder: &Folder, settings: &Settings) -> Result<()> {
    if settings.certificate.is_some() {
        return end(folder, settings).map(drop);
    }
    let root = match Keyed::read(folder, AUTHORITY)? {
        Some(root) => root,
        None => issue(&[], None).map_err(failed)?.write(folder, AUTHORITY)?,
    };
    let (public, names) = (text(root.certificate.to_pem())?, names(settings));
    if folder.read_if_there(ROOT)?.as_ref() != Some(&public) {
        folder.write(ROOT, &public)?;
    }
    let is_good = |server: &Keyed| {
        server.certificate.verify(&root.key).unwrap_or(false)
            && server.has_names(&names)
            && end_of(&server.certificate).is_ok_and(|end| end > now() + RENEWAL_DAYS * DAY)
    };
    if !Keyed::read(folder, SERVER)?.is_some_and(|server| is_good(&server)) {
        issue(&names, Some(&root)).map_err(failed)?.write(folder, SERVER)?;
    }
    Ok(())
}
