//! The state of this backend: its settings, transaction, snapshots, portal and thread.

use super::node::fields;
use super::{Ref, c_string, major, text};
use pgrx::PgMemoryContexts;
use pgrx::pg_sys::{self, CommandId, Oid, SnapshotData, SubTransactionId, XactEvent};
use std::cell::RefCell;
use std::ffi::{CStr, c_void};
use std::sync::Once;
use std::thread::{self, ThreadId};
use std::time::Duration;

/// Wraps expressions that follow no pointer: variables, and functions of the backend's own state.
macro_rules! state {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $body:expr;)*) => { $(
        $(#[$doc])*
        pub fn $name($($argument: $type),*) $(-> $result)? {
            // SAFETY: the expression takes no pointer, and only the backend's one thread writes what it reads.
            unsafe { $body }
        }
    )* };
}

state! {
    fn current_user() -> Oid = pg_sys::GetUserId();
    fn database() -> Oid = pg_sys::MyDatabaseId;
    fn process_id() -> i32 = pg_sys::MyProcPid;
    fn system_identifier() -> u64 = pg_sys::GetSystemIdentifier();
    fn has_client() -> bool = !pg_sys::MyProcPort.is_null();
    fn is_utf8() -> bool = pg_sys::GetDatabaseEncoding() == pg_sys::pg_enc::PG_UTF8 as i32;
    fn is_preloading() -> bool = pg_sys::process_shared_preload_libraries_in_progress;
    fn is_binary_upgrade() -> bool = pg_sys::IsBinaryUpgrade;
    /// A dump turns off the check of functions while it is restored.
    fn is_restoring() -> bool = !pg_sys::check_function_bodies;
    /// The extension whose script is running.
    fn extension_in_creation() -> Option<Oid> = pg_sys::creating_extension.then_some(pg_sys::CurrentExtensionObject);
    fn reload_settings() = pg_sys::ProcessConfigFile(pg_sys::GucContext::PGC_SIGHUP);

    fn subtransaction() -> SubTransactionId = pg_sys::GetCurrentSubTransactionId();
    /// The current command, marked as one that writes.
    fn writing_command() -> CommandId = pg_sys::GetCurrentCommandId(true);
    fn current_command() -> CommandId = pg_sys::GetCurrentCommandId(false);
    fn is_in_subtransaction() -> bool = pg_sys::IsSubTransaction();
    fn transaction_id() -> pg_sys::TransactionId = pg_sys::GetCurrentTransactionId();
    fn next_command() = pg_sys::CommandCounterIncrement();
    fn is_in_transaction_block() -> bool = pg_sys::IsTransactionBlock();
    fn is_serializable() -> bool = pg_sys::XactIsoLevel == pg_sys::XACT_SERIALIZABLE as i32;
    fn has_one_snapshot() -> bool = pg_sys::XactIsoLevel >= pg_sys::XACT_REPEATABLE_READ as i32;

    fn see_changed_catalogs() = pg_sys::AcceptInvalidationMessages();
    fn invalidate_all_plans() = pg_sys::ResetPlanCache();
    fn invalidate_plans_of(relation: Oid) = pg_sys::CacheInvalidateRelcacheByRelid(relation);
}

pub fn session_zone() -> String {
    // SAFETY: a session always has a zone, and that has a name.
    unsafe { text(pg_sys::pg_get_timezone_name(pg_sys::session_timezone)) }
}

pub fn default_access_method() -> String {
    // SAFETY: the setting is a string.
    unsafe { text(pg_sys::default_table_access_method) }
}

/// Changes a setting until the current level of settings ends.
pub fn set_for_this_level(name: &CStr, value: &CStr) {
    let (context, source) = (pg_sys::GucContext::PGC_USERSET, pg_sys::GucSource::PGC_S_SESSION);
    let action = pg_sys::GucAction::GUC_ACTION_SAVE;
    // SAFETY: both strings end in a NUL, and PostgreSQL copies what it keeps.
    unsafe { pg_sys::set_config_option(name.as_ptr(), value.as_ptr(), context, source, action, true, 0, false) };
}

/// Whether the session has the settings that pg_dump gives it, and that no other client has a use for together.
pub fn is_dumping() -> bool {
    // SAFETY: the name ends in a NUL, and the value is copied.
    let setting = |name: &CStr| unsafe { text(pg_sys::GetConfigOption(name.as_ptr(), false, false)) };
    let wanted = [(c"synchronize_seqscans", "off"), (c"transaction_read_only", "on"), (c"search_path", "")];
    wanted.into_iter().all(|(name, value)| setting(name) == value)
}

/// Runs `work` with the rights of `user`, who cannot get back those of the session. After an error, the abort
/// restores them.
pub fn as_user<T>(user: Oid, work: impl FnOnce() -> T) -> T {
    let (mut outer, mut context) = (Oid::INVALID, 0);
    let restricted = (pg_sys::SECURITY_LOCAL_USERID_CHANGE | pg_sys::SECURITY_RESTRICTED_OPERATION) as i32;
    // SAFETY: the first call writes to the variables that it is given, and the others take no pointer.
    let level = unsafe {
        pg_sys::GetUserIdAndSecContext(&mut outer, &mut context);
        pg_sys::SetUserIdAndSecContext(user, context | restricted);
        pg_sys::NewGUCNestLevel()
    };
    let result = work();
    // SAFETY: takes back what was set above, and whatever `work` has set.
    unsafe {
        pg_sys::AtEOXact_GUC(false, level);
        pg_sys::SetUserIdAndSecContext(outer, context);
    }
    result
}

/// Lends `work` the snapshot of the statement that is running.
pub fn with_active_snapshot<T>(work: impl FnOnce(Ref<'_, SnapshotData>) -> T) -> T {
    // SAFETY: an active snapshot outlasts whatever its statement calls.
    let active = || unsafe { Ref::new(pg_sys::GetActiveSnapshot()) };
    if SnapshotId::active().is_some() { work(active()) } else { with_snapshot(|| work(active())) }
}

/// The names and values of some settings.
pub type Settings = &'static [(&'static CStr, &'static CStr)];

/// Runs `work` under `settings`. After an error, the abort takes them back.
#[inline]
pub fn with_settings<T>(settings: Settings, work: impl FnOnce() -> T) -> T {
    // SAFETY: the name ends in a NUL, and so does the value, which is compared before the next call.
    let differs = |(name, value): &&(&CStr, &CStr)| unsafe {
        CStr::from_ptr(pg_sys::GetConfigOption(name.as_ptr(), false, false)) != *value
    };
    let mut level = None;
    for (name, value) in settings.iter().filter(differs) {
        // SAFETY: takes no pointer.
        level.get_or_insert_with(|| unsafe { pg_sys::NewGUCNestLevel() });
        set_for_this_level(name, value);
    }
    let result = work();
    // SAFETY: ends the level that was begun above.
    level.inspect(|&level| unsafe { pg_sys::AtEOXact_GUC(true, level) });
    result
}

/// Raises an error in a read-only transaction.
pub fn check_may_write(command: &str) {
    let command = c_string(command);
    // SAFETY: the name ends in a NUL.
    unsafe { pg_sys::PreventCommandIfReadOnly(command.as_ptr()) };
}

/// Raises an error in a read-only transaction, and in one that could be rolled back after `command`.
pub fn check_writes_alone(command: &str) {
    check_may_write(command);
    let command = c_string(command);
    // SAFETY: the name ends in a NUL.
    unsafe { pg_sys::PreventInTransactionBlock(true, command.as_ptr()) };
}

/// What `statement_timeout` leaves of the current statement's time.
pub fn statement_time_left() -> Option<Duration> {
    // SAFETY: these only read variables and the clock.
    let (timeout, spent) = unsafe {
        (pg_sys::StatementTimeout, pg_sys::GetCurrentTimestamp() - pg_sys::GetCurrentStatementStartTimestamp())
    };
    let spent = Duration::from_micros(spent.max(0) as u64);
    (timeout > 0).then(|| Duration::from_millis(timeout as u64).saturating_sub(spent))
}

/// Whether the statement is to be cancelled, or the process to end.
pub fn has_interrupt() -> bool {
    let flags = [
        &raw const pg_sys::QueryCancelPending,
        &raw const pg_sys::ProcDiePending,
        &raw const pg_sys::ShutdownRequestPending,
    ];
    // SAFETY: plain flags that signal handlers set.
    flags.into_iter().any(|flag| unsafe { flag.read_volatile() } != 0) || major::is_transaction_overdue()
}

/// Runs `work` with the transaction's snapshot as the active one.
pub fn with_snapshot<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the snapshot is copied. After an error, the abort pops it.
    unsafe { pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot()) };
    let result = work();
    // SAFETY: pops what was pushed above.
    unsafe { pg_sys::PopActiveSnapshot() };
    result
}

/// The address of a snapshot. While the snapshot is registered, no later one has that address.
#[derive(Clone, Copy, PartialEq)]
pub struct SnapshotId(pg_sys::Snapshot);

thread_local! {
    /// One entry for each registration that still holds. Only these addresses are ever followed.
    static REGISTERED: RefCell<Vec<SnapshotId>> = RefCell::default();
}

/// When a transaction has ended, PostgreSQL takes its registrations back.
extern "C-unwind" fn forget_registrations(event: XactEvent::Type, _argument: *mut c_void) {
    if !matches!(event, XactEvent::XACT_EVENT_PRE_COMMIT | XactEvent::XACT_EVENT_PRE_PREPARE) {
        REGISTERED.with_borrow_mut(Vec::clear);
    }
}

fields! {
    SnapshotData { curcid: CommandId }
}

impl Ref<'_, SnapshotData> {
    pub fn id(self) -> SnapshotId {
        SnapshotId(self.as_ptr())
    }

    /// Keeps the snapshot, or a copy of it, until [`SnapshotId::unregister`] or the end of the transaction.
    pub fn register(self) -> SnapshotId {
        static CALLBACK: Once = Once::new();
        // SAFETY: the callback takes no argument.
        CALLBACK
            .call_once(|| unsafe { pg_sys::RegisterXactCallback(Some(forget_registrations), std::ptr::null_mut()) });
        // SAFETY: the snapshot is valid.
        let id =
            SnapshotId(unsafe { pg_sys::RegisterSnapshotOnOwner(self.as_ptr(), pg_sys::TopTransactionResourceOwner) });
        REGISTERED.with_borrow_mut(|registered| registered.push(id));
        id
    }
}

impl SnapshotId {
    pub fn active() -> Option<Self> {
        // SAFETY: both only look at the stack of snapshots.
        unsafe { pg_sys::ActiveSnapshotSet().then(|| Self(pg_sys::GetActiveSnapshot())) }
    }

    /// Whether nothing but the gateway's registrations keeps the snapshot.
    pub fn is_unused(self) -> bool {
        let own = REGISTERED.with_borrow(|registered| registered.iter().filter(|&&id| id == self).count());
        // SAFETY: a snapshot that is registered is valid.
        own == 0 || unsafe { (*self.0).active_count == 0 && (*self.0).regd_count as usize == own }
    }

    pub fn unregister(self) {
        let taken = REGISTERED.with_borrow_mut(|all| all.iter().position(|&id| id == self).map(|at| all.remove(at)));
        if taken.is_some() {
            // SAFETY: this gives up one registration that the transaction still holds.
            unsafe { pg_sys::UnregisterSnapshotFromOwner(self.0, pg_sys::TopTransactionResourceOwner) };
        }
    }
}

unsafe extern "C" {
    static mut ActivePortal: pg_sys::Portal;
}

/// The address of a portal, which is never followed.
#[derive(Clone, Copy, PartialEq)]
pub struct PortalId(pg_sys::Portal);

pub fn active_portal() -> Option<PortalId> {
    // SAFETY: reads a variable.
    Some(PortalId(unsafe { ActivePortal })).filter(|portal| !portal.0.is_null())
}

/// Drops `value` when the active portal ends, or now if there is none.
pub fn drop_with_active_portal(value: impl Sized + 'static) {
    if let Some(PortalId(portal)) = active_portal() {
        // SAFETY: the portal that is running is valid.
        PgMemoryContexts::For(unsafe { (*portal).portalContext }).leak_and_drop_on_delete(value);
    }
}

/// Whether the statement is a cursor's, whose first row may be fetched much later.
pub fn is_in_cursor() -> bool {
    // SAFETY: the portal that is running is valid, and has a name.
    active_portal().is_some_and(|PortalId(portal)| unsafe { *(*portal).name } != 0)
}

/// Lends a value that is not `Sync` to code that asks for `Sync`, and panics if another thread uses it.
///
/// The library's closures are `Sync` so that its queries are, but it calls them on the caller's thread.
pub struct ThreadBound<T> {
    value: T,
    thread: ThreadId,
}

// SAFETY: the only way to the value through a shared reference is `get`, which lets just one thread pass.
unsafe impl<T> Sync for ThreadBound<T> {}

impl<T> ThreadBound<T> {
    pub fn new(value: T) -> Self {
        Self { value, thread: thread::current().id() }
    }

    pub fn get(&self) -> &T {
        assert!(thread::current().id() == self.thread, "PostgreSQL must be called on the backend's own thread");
        &self.value
    }
}
