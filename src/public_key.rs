//! Public-key columns: the types `elgamal`, `shareable`, `shared` and `verdict`.
//!
//! Whatever enters one of them has passed every check, subgroups included, and the operations stay
//! within the groups. So they read their arguments without those checks, which cost far more than adding.
//! One function serves all the types, since a value says which it is.

use std::ffi::{CStr, CString};

use pgrx::fcinfo::pg_func_extra;
use pgrx::prelude::*;
use pgrx::{Internal, PgMemoryContexts, PgSqlErrorCode};
use timecrypt_core::public_key::{
    Check, Ciphertext, Constant, Key, Kind, MAX_PLACES, Outcome, Refusal, Scheme, ShareToken, UpdateToken,
};

use crate::error::{OrRaise, malformed, raise};
use crate::pg::aggregate_context;

fn stored(bytes: &[u8]) -> Ciphertext {
    Ciphertext::decode(bytes, Check::Stored).or_raise("encrypted value")
}

fn random() -> [u8; 64] {
    let mut bytes = [0; 64];
    // SAFETY: the length is that of the buffer.
    if !unsafe { pg_sys::pg_strong_random(bytes.as_mut_ptr().cast(), bytes.len()) } {
        error!("could not generate random values");
    }
    bytes
}

/// Raises the error for an operation on `value` and something under the key `other`.
#[cold]
fn refuse(refusal: Refusal, value: &Ciphertext, other: &Key) -> ! {
    let [one, other] = [value.key(), other].map(|key| hex::encode(key.salt()));
    match refusal {
        Refusal::Keys => raise(
            PgSqlErrorCode::ERRCODE_INVALID_PARAMETER_VALUE,
            "cannot combine what is under different keys".into(),
            format!("One key has the id {one}, and the other {other}."),
            Some("If one replaces the other, move the column to it with `timecrypt column rekey`."),
        ),
        Refusal::Range => raise(
            PgSqlErrorCode::ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE,
            "encrypted value out of range".into(),
            format!("A result can have the weight of fewer than 2^64 values, and at most {MAX_PLACES} decimal places."),
            None,
        ),
        Refusal::Kind => raise(
            PgSqlErrorCode::ERRCODE_INVALID_PARAMETER_VALUE,
            "cannot re-encrypt this value".into(),
            "It is under a key that is not shareable, or it has been shared already.".into(),
            None,
        ),
    }
}

fn what(kind: Kind) -> String {
    format!("{} value", kind.name())
}

fn from_text(text: &CStr, kind: Kind) -> Vec<u8> {
    Ciphertext::bytes_of_text(text.to_bytes(), kind)
        .and_then(|bytes| Ciphertext::decode_as(&bytes, kind).map(|_| bytes))
        .unwrap_or_else(|error| malformed(PgSqlErrorCode::ERRCODE_INVALID_TEXT_REPRESENTATION, &what(kind), error))
}

fn from_bytes(bytes: &[u8], kind: Kind) -> Vec<u8> {
    Ciphertext::decode_as(bytes, kind).or_raise(&what(kind));
    bytes.to_vec()
}

macro_rules! type_functions {
    ($kind:expr, $input:ident, $output:ident, $receive:ident, $cast:ident) => {
        #[pg_extern(sql = false)]
        fn $input(text: &CStr) -> Vec<u8> {
            from_text(text, $kind)
        }

        #[pg_extern(sql = false)]
        fn $output(value: &[u8]) -> CString {
            CString::new(format!("{}:{}", $kind.name(), hex::encode(value))).unwrap_or_default()
        }

        #[pg_extern(sql = false)]
        fn $receive(mut message: Internal) -> Option<Vec<u8>> {
            crate::pg::received(&mut message).map(|bytes| from_bytes(bytes, $kind))
        }

        #[pg_extern(sql = false)]
        fn $cast(bytes: &[u8]) -> Vec<u8> {
            from_bytes(bytes, $kind)
        }
    };
}

type_functions!(Kind::Number(Scheme::ElGamal), elgamal_in, elgamal_out, elgamal_recv, elgamal_from_bytea);
type_functions!(Kind::Number(Scheme::Shareable), shareable_in, shareable_out, shareable_recv, shareable_from_bytea);
type_functions!(Kind::Number(Scheme::Shared), shared_in, shared_out, shared_recv, shared_from_bytea);
type_functions!(Kind::Verdict, verdict_in, verdict_out, verdict_recv, verdict_from_bytea);

#[pg_extern(sql = false)]
fn ciphertext_key(value: &[u8]) -> Vec<u8> {
    Ciphertext::key_of(value).or_raise("encrypted value").as_bytes().to_vec()
}

#[pg_extern(sql = false)]
fn ciphertext_weight(value: &[u8]) -> Option<AnyNumeric> {
    stored(value).number().ok().map(|(_, weight)| weight.into())
}

#[pg_extern(sql = false)]
fn ciphertext_places(value: &[u8]) -> Option<i32> {
    stored(value).number().ok().map(|(places, _)| places.into())
}

fn constant(number: &AnyNumeric) -> Constant {
    number.to_string().parse().unwrap_or_else(|_| {
        raise(
            PgSqlErrorCode::ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE,
            "constant out of range for an encrypted value".into(),
            format!("It must be finite, with at most 38 digits and {MAX_PLACES} decimal places."),
            None,
        )
    })
}

fn unary(value: &[u8], change: impl FnOnce(&mut Ciphertext) -> Outcome<()>) -> Vec<u8> {
    let mut value = stored(value);
    change(&mut value).unwrap_or_else(|refusal| refuse(refusal, &value, value.key()));
    value.encode()
}

fn binary(left: &[u8], right: &[u8], change: impl FnOnce(&mut Ciphertext, &mut Ciphertext) -> Outcome<()>) -> Vec<u8> {
    let (mut left, mut right) = (stored(left), stored(right));
    change(&mut left, &mut right).unwrap_or_else(|refusal| refuse(refusal, &left, right.key()));
    left.encode()
}

fn subtract(left: &mut Ciphertext, right: &mut Ciphertext) -> Outcome<()> {
    right.negate().and_then(|()| left.add(right))
}

fn subtract_constant(value: &mut Ciphertext, number: &AnyNumeric) -> Outcome<()> {
    value.add_constant(constant(number).negated().ok_or(Refusal::Range)?)
}

fn test_for_zero(value: &mut Ciphertext) -> Outcome<()> {
    value.is_zero(&mut random).map(|verdict| *value = verdict)
}

#[pg_extern(sql = false)]
fn ciphertext_add(left: &[u8], right: &[u8]) -> Vec<u8> {
    binary(left, right, Ciphertext::add)
}

#[pg_extern(sql = false)]
fn ciphertext_subtract(left: &[u8], right: &[u8]) -> Vec<u8> {
    binary(left, right, subtract)
}

#[pg_extern(sql = false)]
fn ciphertext_negate(value: &[u8]) -> Vec<u8> {
    unary(value, Ciphertext::negate)
}

#[pg_extern(sql = false)]
fn ciphertext_add_constant(value: &[u8], number: AnyNumeric) -> Vec<u8> {
    unary(value, |value| value.add_constant(constant(&number)))
}

#[pg_extern(sql = false)]
fn constant_add_ciphertext(number: AnyNumeric, value: &[u8]) -> Vec<u8> {
    ciphertext_add_constant(value, number)
}

#[pg_extern(sql = false)]
fn ciphertext_subtract_constant(value: &[u8], number: AnyNumeric) -> Vec<u8> {
    unary(value, |value| subtract_constant(value, &number))
}

#[pg_extern(sql = false)]
fn constant_subtract_ciphertext(number: AnyNumeric, value: &[u8]) -> Vec<u8> {
    unary(value, |value| value.negate().and_then(|()| value.add_constant(constant(&number))))
}

#[pg_extern(sql = false)]
fn ciphertext_multiply_constant(value: &[u8], number: AnyNumeric) -> Vec<u8> {
    unary(value, |value| value.multiply(constant(&number)))
}

#[pg_extern(sql = false)]
fn constant_multiply_ciphertext(number: AnyNumeric, value: &[u8]) -> Vec<u8> {
    ciphertext_multiply_constant(value, number)
}

#[pg_extern(sql = false)]
fn ciphertext_equal(left: &[u8], right: &[u8]) -> Vec<u8> {
    binary(left, right, |left, right| subtract(left, right).and_then(|()| test_for_zero(left)))
}

#[pg_extern(sql = false)]
fn ciphertext_equal_constant(value: &[u8], number: AnyNumeric) -> Vec<u8> {
    unary(value, |value| subtract_constant(value, &number).and_then(|()| test_for_zero(value)))
}

/// The state of `timecrypt.sum`. Its elements stay in the form that adds quickest, and are encoded once
/// for each result. It is never dropped, and has nothing to free.
fn new_state(context: pg_sys::MemoryContext, value: Ciphertext) -> Internal {
    const { assert!(align_of::<Ciphertext>() <= pg_sys::MAXIMUM_ALIGNOF as usize) };
    // SAFETY: `context` is live, and the allocation is large and aligned enough.
    unsafe {
        let state = pg_sys::MemoryContextAlloc(context, size_of::<Ciphertext>()).cast::<Ciphertext>();
        state.write(value);
        Internal::from(Some(pg_sys::Datum::from(state)))
    }
}

fn sum_of(state: &mut Internal) -> Option<&mut Ciphertext> {
    // SAFETY: the aggregate hands its functions only states that `new_state` made.
    unsafe { state.get_mut() }
}

fn add(mut state: Internal, value: Option<Ciphertext>, fcinfo: pg_sys::FunctionCallInfo) -> Internal {
    match (sum_of(&mut state), value) {
        (Some(sum), Some(mut value)) => sum.add(&mut value).unwrap_or_else(|refusal| refuse(refusal, sum, value.key())),
        (None, Some(value)) => return new_state(aggregate_context(fcinfo), value),
        (_, None) => {}
    }
    state
}

#[pg_extern(sql = false)]
fn ciphertext_sum_step(state: Internal, value: Option<&[u8]>, fcinfo: pg_sys::FunctionCallInfo) -> Internal {
    add(state, value.map(stored), fcinfo)
}

#[pg_extern(sql = false)]
fn ciphertext_sum_combine(state: Internal, mut other: Internal, fcinfo: pg_sys::FunctionCallInfo) -> Internal {
    add(state, sum_of(&mut other).cloned(), fcinfo)
}

/// Also serialises a partial state.
#[pg_extern(sql = false)]
fn ciphertext_sum_final(mut state: Internal) -> Option<Vec<u8>> {
    sum_of(&mut state).map(|sum| sum.encode())
}

#[pg_extern(sql = false)]
fn ciphertext_sum_deserialize(sum: &[u8], _unused: Internal, fcinfo: pg_sys::FunctionCallInfo) -> Internal {
    aggregate_context(fcinfo);
    new_state(PgMemoryContexts::CurrentMemoryContext.value(), stored(sum))
}

/// Checks a token once for all the rows that it is used on. It is forgotten with the calling expression.
fn with_token<T>(
    fcinfo: pg_sys::FunctionCallInfo,
    bytes: &[u8],
    decode: impl FnOnce(&[u8]) -> T,
    use_it: impl FnOnce(&T) -> Vec<u8>,
) -> Vec<u8> {
    // SAFETY: `fcinfo` is the current call's, and each SQL function keeps one type in its `fn_extra`.
    let mut kept = unsafe { pg_func_extra(fcinfo, || None::<(Vec<u8>, T)>) };
    kept.take_if(|(known, _)| known != bytes);
    use_it(&kept.get_or_insert_with(|| (bytes.to_vec(), decode(bytes))).1)
}

#[pg_extern(sql = false)]
fn ciphertext_share(value: &[u8], token: &[u8], fcinfo: pg_sys::FunctionCallInfo) -> Vec<u8> {
    let (value, decode) = (stored(value), |bytes: &[u8]| ShareToken::decode(bytes).or_raise("sharing token"));
    with_token(fcinfo, token, decode, |token| {
        token.share(&value).unwrap_or_else(|refusal| refuse(refusal, &value, token.from())).encode()
    })
}

#[pg_extern(sql = false)]
fn ciphertext_rekey(value: &[u8], token: &[u8], fcinfo: pg_sys::FunctionCallInfo) -> Vec<u8> {
    let (value, decode) = (stored(value), |bytes: &[u8]| UpdateToken::decode(bytes).or_raise("update token"));
    with_token(fcinfo, token, decode, |token| {
        token.rekey(&value, &mut random).unwrap_or_else(|refusal| refuse(refusal, &value, token.from())).encode()
    })
}
