//! Memory contexts, and datums that know their type and how long they last.

use super::{Settings, c_string, text, with_settings};
use pgrx::heap_tuple::PgHeapTuple;
use pgrx::pg_sys::{self, Oid};
use pgrx::{AnyNumeric, Array, FromDatum, IntoDatum, PgMemoryContexts, PgTupleDesc};
use std::borrow::Cow;
use std::cmp::Ordering;
use std::ffi::c_char;
use std::marker::PhantomData;
use std::ptr::null_mut;

/// A memory context that is neither reset nor deleted during `'a`.
#[derive(Clone, Copy)]
pub struct Memory<'a>(pg_sys::MemoryContext, PhantomData<&'a ()>);

impl Memory<'_> {
    /// # Safety
    /// The context must be neither reset nor deleted during the handle's lifetime.
    #[inline]
    pub unsafe fn new(context: pg_sys::MemoryContext) -> Self {
        Self(context, PhantomData)
    }

    /// # Safety
    /// As for [`Self::new`], of the current context. PostgreSQL keeps that until a callback returns.
    #[inline]
    pub unsafe fn current() -> Self {
        // SAFETY: reads a variable.
        Self(unsafe { pg_sys::CurrentMemoryContext }, PhantomData)
    }

    /// Moves `state` to where it stays until this context goes, and drops it then, also after an error.
    ///
    /// # Safety
    /// Dropping `state` must not follow what it borrows.
    pub unsafe fn keep<T>(self, state: T) -> *mut std::ffi::c_void {
        PgMemoryContexts::For(self.0).leak_and_drop_on_delete(state).cast()
    }

    pub(super) fn as_ptr(self) -> pg_sys::MemoryContext {
        self.0
    }

    /// Has `work` palloc here. After an error, PostgreSQL chooses the current context anew.
    #[inline]
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        // SAFETY: this context is valid.
        let outer = unsafe { pg_sys::MemoryContextSwitchTo(self.0) };
        let result = work();
        // SAFETY: the caller's context is still valid.
        unsafe { pg_sys::MemoryContextSwitchTo(outer) };
        result
    }

    pub(super) fn c_text(self, text: &str) -> *mut c_char {
        let text = c_string(text);
        // SAFETY: the string ends in a NUL.
        unsafe { pg_sys::MemoryContextStrdup(self.0, text.as_ptr()) }
    }
}

/// Gives `work` a context of its own, and frees that afterwards.
pub fn in_temporary_memory<T>(work: impl FnOnce(Memory<'_>) -> T) -> T {
    let (first, largest) = (pg_sys::ALLOCSET_SMALL_INITSIZE as usize, pg_sys::ALLOCSET_DEFAULT_MAXSIZE as usize);
    // SAFETY: the name is static. After an error, the context goes with its parent.
    let context = unsafe {
        pg_sys::AllocSetContextCreateInternal(pg_sys::CurrentMemoryContext, c"timecrypt".as_ptr(), 0, first, largest)
    };
    let result = work(Memory(context, PhantomData));
    // SAFETY: the result's type cannot name the handle's lifetime, so nothing points into the context.
    unsafe { pg_sys::MemoryContextDelete(context) };
    result
}

pub fn is_time_type(oid: Oid) -> bool {
    matches!(oid, pg_sys::TIMESTAMPTZOID | pg_sys::TIMESTAMPOID | pg_sys::DATEOID)
}

#[inline]
pub fn is_text_type(oid: Oid) -> bool {
    matches!(oid, pg_sys::TEXTOID | pg_sys::VARCHAROID | pg_sys::BPCHAROID)
}

/// A value other than NULL, with its type. Whatever it points to lasts for `'a`.
#[derive(Clone, Copy)]
pub struct Datum<'a> {
    raw: pg_sys::Datum,
    oid: Oid,
    memory: PhantomData<&'a ()>,
}

impl<'a> Datum<'a> {
    /// # Safety
    /// `raw` must be a value of the type `oid` that lasts for `'a`.
    #[inline]
    pub unsafe fn new(raw: pg_sys::Datum, oid: Oid) -> Self {
        Self { raw, oid, memory: PhantomData }
    }

    #[inline]
    pub fn raw(self) -> pg_sys::Datum {
        self.raw
    }

    /// As the result of a function whose SQL declaration has this datum's type.
    pub fn returned(self) -> pgrx::Internal {
        Some(self.raw).into()
    }

    #[inline]
    pub fn oid(self) -> Oid {
        self.oid
    }

    /// The bits of a value that is passed by value.
    #[inline]
    pub fn word(self) -> u64 {
        self.raw.value() as u64
    }

    /// The bytes of a value of variable length, as text. Only a toasted value costs a call into PostgreSQL.
    #[inline]
    pub fn text(self, memory: Memory<'a>) -> Cow<'a, str> {
        // SAFETY: the look-up takes any OID.
        assert!(is_text_type(self.oid) || unsafe { pg_sys::get_typlen(self.oid) } == -1, "a datum is not text");
        let mut varlena = self.raw.cast_mut_ptr::<pg_sys::varlena>();
        // SAFETY: the datum is a varlena. Both it and its detoasted copy last for `'a`.
        String::from_utf8_lossy(unsafe {
            if pgrx::varatt_is_1b_e(varlena) || pgrx::varatt_is_4b_c(varlena) {
                varlena = memory.run(|| pg_sys::pg_detoast_datum_packed(varlena));
            }
            pgrx::varlena_to_byte_slice(varlena)
        })
    }

    /// `None` for another type, here and in the next three.
    pub fn interval(self) -> Option<pg_sys::Interval> {
        // SAFETY: a datum of this type points to this struct.
        (self.oid == pg_sys::INTERVALOID).then(|| unsafe { *self.raw.cast_mut_ptr::<pg_sys::Interval>() })
    }

    pub fn string(self) -> Option<String> {
        // SAFETY: the datum is of this type, and the result is a copy.
        (self.oid == pg_sys::TEXTOID).then(|| unsafe { String::from_datum(self.raw, false) })?
    }

    pub fn numeric(self) -> Option<AnyNumeric> {
        // SAFETY: the datum is of this type, and the result is a copy.
        (self.oid == pg_sys::NUMERICOID).then(|| unsafe { AnyNumeric::from_datum(self.raw, false) })?
    }

    /// The elements of a `float8[]`, unless one is NULL.
    pub fn floats(self) -> Option<Vec<f64>> {
        let is_floats = super::base_type(self.oid) == pg_sys::FLOAT8ARRAYOID;
        // SAFETY: the datum is of this type, and the result is a copy.
        is_floats.then(|| unsafe { Array::<f64>::from_datum(self.raw, false) })??.iter().collect()
    }

    /// The elements of an array, but for NULLs.
    pub fn elements(self, memory: Memory<'a>) -> Vec<Self> {
        // SAFETY: the look-up takes any OID.
        assert_ne!(unsafe { pg_sys::get_base_element_type(self.oid) }, Oid::INVALID, "a datum is not an array");
        let (mut elements, mut element, mut is_null) = (Vec::new(), self.raw, false);
        // SAFETY: the datum is an array. Its elements point into it or into its copy in `memory`.
        memory.run(|| unsafe {
            let array = pg_sys::pg_detoast_datum(self.raw.cast_mut_ptr()).cast::<pg_sys::ArrayType>();
            let iterator = pg_sys::array_create_iterator(array, 0, null_mut());
            while pg_sys::array_iterate(iterator, &mut element, &mut is_null) {
                elements.extend((!is_null).then(|| Self::new(element, (*array).elemtype)));
            }
        });
        elements
    }
}

/// A type, and how its datums are made and read.
#[derive(Clone, Copy, PartialEq)]
pub struct Type {
    oid: Oid,
    form: Form,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// Passed by value.
    Word,
    Text,
    /// Through the input and output functions of the type, or of a domain's base, under these settings.
    Printed {
        input: Oid,
        parameter: Oid,
        output: Oid,
        settings: Settings,
    },
}

impl Type {
    pub const TEXT: Self = Self { oid: pg_sys::TEXTOID, form: Form::Text };

    /// A type that is passed by value, and read as its bits.
    pub fn of_words(oid: Oid) -> Self {
        // SAFETY: the look-up takes any OID.
        assert!(unsafe { pg_sys::get_typbyval(oid) }, "a type is not passed by value");
        Self { oid, form: Form::Word }
    }

    /// Any type, read as the text that it has under `settings`.
    pub fn of_text(oid: Oid, settings: Settings) -> Self {
        let base = super::base_type(oid);
        if is_text_type(base) {
            return Self { oid, form: Form::Text };
        }
        let (mut input, mut parameter, mut output) = (Oid::INVALID, Oid::INVALID, Oid::INVALID);
        // SAFETY: both write to the variables that they are given, or raise an error.
        unsafe {
            pg_sys::getTypeInputInfo(base, &mut input, &mut parameter);
            pg_sys::getTypeOutputInfo(base, &mut output, &mut false);
        }
        Self { oid, form: Form::Printed { input, parameter, output, settings } }
    }

    #[inline]
    pub fn oid(&self) -> Oid {
        self.oid
    }

    /// The datum with these bits, of a type that is passed by value.
    #[inline]
    pub fn word(&self, bits: u64) -> Datum<'static> {
        assert!(matches!(self.form, Form::Word), "a type is not passed by value");
        Datum { raw: bits.into(), oid: self.oid, memory: PhantomData }
    }

    /// The datum with this text, of a type that is read as text.
    #[inline]
    pub fn parse<'a>(&self, text: &str, memory: Memory<'a>) -> Datum<'a> {
        let raw = memory.run(|| match self.form {
            Form::Printed { input, parameter, settings, .. } => with_settings(settings, || {
                // SAFETY: this is the type's own input function, which checks the text.
                Some(unsafe { pg_sys::OidInputFunctionCall(input, memory.c_text(text), parameter, -1) })
            }),
            Form::Text => text.into_datum(),
            Form::Word => None,
        });
        Datum { raw: raw.expect("a type is read as its bits"), oid: self.oid, memory: PhantomData }
    }

    /// The reverse of [`Self::parse`].
    #[inline]
    pub fn print<'a>(&self, datum: Datum<'a>, memory: Memory<'a>) -> Cow<'a, str> {
        let Form::Printed { output, settings, .. } = self.form else { return datum.text(memory) };
        assert!(datum.oid == self.oid, "a datum is of another type than its column");
        // SAFETY: this is the output function of the datum's type, and it gives a string.
        let print = || unsafe { text(pg_sys::OidOutputFunctionCall(output, datum.raw)) };
        memory.run(|| with_settings(settings, print)).into()
    }
}

/// An attribute of a composite value.
pub enum Part {
    Float(f64),
    Floats(Vec<f64>),
    Integers(Vec<i64>),
}

/// A value of the composite type `oid`, whose attributes must have the types of `parts`.
pub fn composite<const N: usize>(oid: Oid, parts: [Part; N], memory: Memory<'_>) -> Option<Datum<'_>> {
    let raw = memory.run(|| {
        let descriptor = PgTupleDesc::for_composite_type_by_oid(oid)?;
        let typed = parts.map(|part| match part {
            Part::Float(x) => (pg_sys::FLOAT8OID, x.into_datum()),
            Part::Floats(floats) => (pg_sys::FLOAT8ARRAYOID, floats.into_datum()),
            Part::Integers(integers) => (pg_sys::INT8ARRAYOID, integers.into_datum()),
        });
        let types = descriptor.iter().map(|attribute| attribute.atttypid);
        assert!(types.eq(typed.map(|(oid, _)| oid)), "a composite type has other attributes");
        // SAFETY: the datums have the attributes' types.
        unsafe { PgHeapTuple::from_datums(descriptor, typed.map(|(_, datum)| datum)) }.ok()?.into_composite_datum()
    });
    Some(Datum { raw: raw?, oid, memory: PhantomData })
}

/// A B-tree's comparison function.
pub struct Comparator<'a> {
    function: pg_sys::FmgrInfo,
    types: [Oid; 2],
    memory: Memory<'a>,
}

impl<'a> Comparator<'a> {
    pub fn new(oid: Oid, memory: Memory<'a>) -> Self {
        let (mut function, mut types, mut count) = (pg_sys::FmgrInfo::default(), null_mut(), 0);
        // SAFETY: both write to the variables that they are given, or raise an error. `types` has `count` OIDs.
        let types = memory.run(|| unsafe {
            pg_sys::fmgr_info(oid, &mut function);
            pg_sys::get_func_signature(oid, &mut types, &mut count);
            std::slice::from_raw_parts(types, count as usize).try_into()
        });
        Self { function, types: types.expect("a comparison has two arguments"), memory }
    }

    pub fn compare(&mut self, left: Datum<'_>, right: Datum<'_>) -> Ordering {
        assert_eq!([left.oid, right.oid], self.types, "a comparison is of other types");
        let function = &raw mut self.function;
        // SAFETY: the arguments have the function's types.
        let sign =
            self.memory.run(|| unsafe { pg_sys::FunctionCall2Coll(function, Oid::INVALID, left.raw, right.raw) });
        (sign.value() as i32).cmp(&0)
    }
}

/// The `timestamp` that the clocks of `zone`, or else of the session, show at the `timestamptz` `time`.
pub fn local_time(time: i64, zone: Option<&str>) -> Option<i64> {
    let call = pgrx::direct_function_call_as_datum;
    // SAFETY: each function gets arguments of its types.
    let local = unsafe {
        match zone {
            Some(zone) => call(pg_sys::timestamptz_zone, &[zone.into_datum(), Some(time.into())]),
            None => call(pg_sys::timestamptz_timestamp, &[Some(time.into())]),
        }
    };
    local.map(|local| local.value() as i64)
}
