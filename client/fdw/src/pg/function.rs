//! A call of a function as the function manager makes it: its arguments, and its result given as text.

use super::{Datum, Memory, Ref, Type};
use pgrx::pg_sys::{self, FunctionCallInfoBaseData, Oid};
use std::ptr::null_mut;

/// Whether a function's first argument is a `regclass`.
pub fn takes_relation(function: Oid) -> bool {
    let (mut types, mut count) = (null_mut(), 0);
    // SAFETY: the look-up writes to the variables that it is given, or raises an error. `types` has `count` OIDs.
    unsafe {
        pg_sys::get_func_signature(function, &mut types, &mut count);
        count > 0 && *types == pg_sys::REGCLASSOID
    }
}

impl<'a> Ref<'a, FunctionCallInfoBaseData> {
    pub fn function(self) -> Oid {
        // SAFETY: a call through the function manager has its function's description.
        unsafe { (*(*self.as_ptr()).flinfo).fn_oid }
    }

    /// Each with its type, which is invalid unless the call is an expression's.
    pub fn arguments(self) -> Vec<(Oid, Option<Datum<'a>>)> {
        // SAFETY: the call has `nargs` arguments, each of the type that its expression says.
        unsafe {
            let (call, first) = (self.as_ptr(), (&raw const (*self.as_ptr()).args).cast::<pg_sys::NullableDatum>());
            let argument = |at: i16| {
                let (oid, given) = (pg_sys::get_fn_expr_argtype((*call).flinfo, at.into()), *first.add(at as usize));
                (oid, (!given.isnull && oid != Oid::INVALID).then(|| Datum::new(given.value, oid)))
            };
            (0..(*call).nargs).map(argument).collect()
        }
    }

    /// What the function returns, from the text of its one value or of each row's values in turn.
    pub fn result(self, values: &[Option<String>], memory: Memory<'a>) -> pg_sys::Datum {
        let (call, result_type) = (self.as_ptr(), super::result_type(self.function()));
        // SAFETY: as in `function`.
        if !unsafe { (*(*call).flinfo).fn_retset } {
            let value = values.first().and_then(Option::as_deref).unwrap_or_default();
            return Type::of_text(result_type, &[]).parse(value, memory).raw();
        }
        let mut texts: Vec<_> =
            values.iter().map(|value| value.as_ref().map_or(null_mut(), |value| memory.c_text(value))).collect();
        // SAFETY: the first call sets up the descriptor and the store, or raises an error. Each row has a string or
        // NULL for every attribute.
        unsafe {
            pg_sys::InitMaterializedSRF(call, pg_sys::MAT_SRF_USE_EXPECTED_DESC);
            let set = (*call).resultinfo.cast::<pg_sys::ReturnSetInfo>();
            let attributes = pg_sys::TupleDescGetAttInMetadata((*set).setDesc);
            for row in texts.chunks_exact_mut((*(*set).setDesc).natts as usize) {
                pg_sys::tuplestore_puttuple(
                    (*set).setResult,
                    pg_sys::BuildTupleFromCStrings(attributes, row.as_mut_ptr()),
                );
            }
        }
        pg_sys::Datum::null()
    }
}

/// The function that has this qualified name and takes just these types.
pub fn function_named(memory: Memory<'_>, name: [&str; 2], types: &[Oid]) -> Oid {
    let name = super::List::of(memory, name.map(|part| super::string(memory, part))).as_ptr();
    // SAFETY: the list holds strings. The look-up raises an error unless there is such a function.
    unsafe { pg_sys::LookupFuncName(name, types.len() as i32, types.as_ptr(), false) }
}
