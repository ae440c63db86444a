//! Gateways that share their definitions change them in turn, so that each change starts from all earlier ones.
//!
//! A transaction asks the process of `timecrypt gateway`, which answers with a line: an empty one once this gateway has
//! the turn and the others' changes, or else the reason why not. The turn lasts while the connection is open.

use crate::error::{self, report};
use crate::pg::{self, Memory, Name, Node};
use pgrx::pg_sys::{self, CommandId, ObjectType};
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting};
use std::cell::RefCell;
use std::io::{BufRead, BufReader, ErrorKind};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

/// Both are in the data directory.
const SOCKET: &str = "keeper.socket";
const HAS_PEERS: &str = "has_peers";
const TICK: Duration = Duration::from_millis(50);
/// That process gives up earlier, unless it is stuck.
const PATIENCE: Duration = Duration::from_secs(45);

static TAKES_TURNS: GucSetting<bool> = GucSetting::<bool>::new(false);

thread_local! {
    /// Set once the transaction may change definitions. A gateway by itself may without an answer.
    static TURN: RefCell<Option<Option<UnixStream>>> = RefCell::default();
}

pub fn register() {
    GucRegistry::define_bool_guc(
        c"timecrypt.takes_turns",
        c"Whether a change of a definition waits for this gateway's turn.",
        c"`timecrypt gateway` turns it on.",
        &TAKES_TURNS,
        GucContext::Suset,
        GucFlags::default(),
    );
}

fn is_temporary(name: Name<'_>) -> bool {
    name.look_up().and_then(pg::class).is_some_and(|class| class.relpersistence as u8 == pg_sys::RELPERSISTENCE_TEMP)
}

/// Whether a statement may change what gateways share.
fn is_shared<'a>(statement: Node<'a>, memory: Memory<'a>) -> bool {
    use ObjectType::*;
    use pg_sys::NodeTag::*;
    let lasts =
        |name: Name<'_>| name.relpersistence() as u8 != pg_sys::RELPERSISTENCE_TEMP && name.schemaname() != "pg_temp";
    let answer = || match statement.type_() {
        T_RefreshMatViewStmt | T_ClusterStmt | T_AlterSystemStmt => Some(false),
        T_CreateStmt => Some(lasts(statement.cast::<pg_sys::CreateStmt>()?.relation())),
        T_CreateTableAsStmt => Some(lasts(statement.cast::<pg_sys::CreateTableAsStmt>()?.into().rel())),
        T_ViewStmt => Some(lasts(statement.cast::<pg_sys::ViewStmt>()?.view())),
        T_CreateSeqStmt => Some(lasts(statement.cast::<pg_sys::CreateSeqStmt>()?.sequence())),
        T_RenameStmt => Some(!is_temporary(statement.cast::<pg_sys::RenameStmt>()?.relation()?)),
        T_IndexStmt => Some(!is_temporary(statement.cast::<pg_sys::IndexStmt>()?.relation())),
        T_AlterTableStmt => Some(!is_temporary(statement.cast::<pg_sys::AlterTableStmt>()?.relation())),
        T_DropStmt => {
            let drop = statement.cast::<pg_sys::DropStmt>()?;
            let mut names = drop.objects().iter().map(|name| Name::of_parts(memory, &name.name_parts()));
            matches!(drop.removeType(), OBJECT_TABLE | OBJECT_VIEW | OBJECT_INDEX | OBJECT_SEQUENCE)
                .then(|| !names.all(is_temporary))
        }
        _ => None,
    };
    statement.is_definition() && answer().unwrap_or(true)
}

fn ask() -> Result<UnixStream, String> {
    let (until, silent) =
        (Instant::now() + PATIENCE, || "the process of `timecrypt gateway` does not answer".to_owned());
    let goes_on = || {
        pgrx::check_for_interrupts!();
        Instant::now() < until
    };
    let stream = loop {
        match UnixStream::connect(SOCKET) {
            Ok(stream) => break stream,
            // It may be starting.
            Err(_) if Path::new(HAS_PEERS).exists() && goes_on() => std::thread::sleep(TICK),
            Err(_) => return Err(silent()),
        }
    };
    stream.set_read_timeout(Some(TICK)).map_err(|cause| cause.to_string())?;
    let (mut reader, mut line) = (BufReader::new(&stream), Vec::new());
    while reader.read_until(b'\n', &mut line).is_err_and(|cause| cause.kind() == ErrorKind::WouldBlock) && goes_on() {}
    match line.strip_suffix(b"\n") {
        Some([]) => Ok(stream),
        Some(reason) => Err(String::from_utf8_lossy(reason).into_owned()),
        None => Err(silent()),
    }
}

/// Call before a statement is looked at. What the worker changes, it has from the store. If it had to ask, gives
/// the present command.
pub fn take<'a>(statement: Node<'a>, memory: Memory<'a>) -> Option<CommandId> {
    if !TAKES_TURNS.get() || !pg::has_client() || TURN.with_borrow(Option::is_some) || !is_shared(statement, memory) {
        return None;
    }
    match ask() {
        Err(reason) if Path::new(HAS_PEERS).exists() => {
            report(error::LOCK_NOT_AVAILABLE, format!("it is not this gateway's turn to change definitions: {reason}"))
                .hint("Try again. A superuser can go ahead with timecrypt.takes_turns off.")
                .raise()
        }
        turn => TURN.set(Some(turn.ok())),
    }
    pg::see_changed_catalogs();
    Some(pg::current_command())
}

/// Call after such a statement. It may have changed nothing, as `DROP … IF EXISTS` can.
pub fn end_if_unused(first: CommandId) {
    // Only a command that has written has a successor.
    pg::next_command();
    if pg::current_command() == first {
        end();
    }
}

/// Call when the transaction has ended.
pub fn end() {
    TURN.take();
}
