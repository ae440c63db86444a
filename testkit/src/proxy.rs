//! A proxy on loopback between clients and a test server. It can delay, stall, cut and lose a commit.
//! It reads PostgreSQL's protocol, so clients must not use TLS.

use crate::wire::{read_message, server_of};
use std::io::{self, BufReader, BufWriter, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};
use timecrypt::StoreAddress;

/// Which half of a commit is lost. The connection goes with it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    /// The server never gets the `COMMIT`.
    Request,
    /// The server commits, and the client does not hear of it.
    Acknowledgement,
}

/// What a server can tell of a message, apart from the values in it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Message {
    pub is_request: bool,
    pub kind: char,
    pub length: usize,
    /// Empty unless it carries a statement.
    pub sql: String,
}

#[derive(Default)]
struct State {
    is_stalled: bool,
    is_down: bool,
    is_closed: bool,
    /// The loss that awaits the next commit, and whether the proxy is down after it.
    loss: Option<(Loss, bool)>,
    /// Set while a slab that commits by itself awaits its answer.
    is_slab_out: bool,
    statements: u64,
    /// The number of statements after which it stalls.
    stalls_at: Option<u64>,
    /// Or the word in a statement.
    stalls_on: Option<&'static str>,
    /// How long replies are held back.
    delay: Duration,
    /// How many round trips have ended, and the one that the latest request began.
    round_trips: u64,
    begun: u64,
    /// `None` until they are first asked for.
    messages: Option<Vec<Message>>,
    sockets: Vec<TcpStream>,
}

impl State {
    fn close_sockets(&mut self) {
        self.sockets.drain(..).for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }

    fn note(&mut self, is_request: bool, kind: u8, body: &[u8]) {
        let Some(messages) = &mut self.messages else { return };
        let sql = if is_request && matches!(kind, b'P' | b'Q') {
            String::from_utf8_lossy(body).into()
        } else {
            String::new()
        };
        messages.push(Message { is_request, kind: kind.into(), length: body.len(), sql });
    }

    /// Fails if `loss` is the one that is due.
    fn lose(&mut self, loss: Loss) -> io::Result<()> {
        let Some((_, stays_down)) = self.loss.take_if(|(due, _)| *due == loss) else { return Ok(()) };
        self.is_down = stays_down;
        self.close_sockets();
        Err(io::ErrorKind::ConnectionAborted.into())
    }
}

/// When a reply is due, the round trip that it ends, and its bytes.
type Delayed = (Instant, u64, Vec<u8>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

impl Shared {
    /// The state, once the proxy is not stalled.
    fn flowing(&self) -> MutexGuard<'_, State> {
        self.changed.wait_while(self.state.lock().unwrap(), |state| state.is_stalled).unwrap()
    }

    fn pass_requests(&self, client: &TcpStream, server: &mut TcpStream) -> io::Result<()> {
        let (mut client, mut has_started) = (BufReader::new(client), false);
        let mut is_in_transaction = false;
        loop {
            let has_type = std::mem::replace(&mut has_started, true);
            let message = read_message(&mut client, has_type)?;
            let (kind, body) = if has_type { (message[0], &message[5..]) } else { (0, &message[4..]) };
            let mut state = self.flowing();
            state.note(true, kind, body);
            state.statements += u64::from(matches!(kind, b'E' | b'Q'));
            state.begun = state.round_trips + 1;
            let statements = state.statements;
            let has_word = |word: &mut &str| kind == b'Q' && String::from_utf8_lossy(body).contains(*word);
            state.is_stalled = state.stalls_at.take_if(|at| *at <= statements).is_some()
                || state.stalls_on.take_if(has_word).is_some();
            let says = |word: &[u8]| matches!(kind, b'P' | b'Q') && body.windows(word.len()).any(|text| text == word);
            is_in_transaction = says(b"BEGIN") || (is_in_transaction && !says(b"COMMIT\0") && !says(b"ROLLBACK\0"));
            let is_slab = says(b"append_slab") && !is_in_transaction;
            state.is_slab_out |= is_slab && state.loss.is_some_and(|(loss, _)| loss == Loss::Acknowledgement);
            if is_slab || says(b"COMMIT\0") {
                state.lose(Loss::Request)?;
            }
            drop(state);
            server.write_all(&message)?;
        }
    }

    fn read_replies(&self, server: &TcpStream, line: SyncSender<Delayed>) -> io::Result<()> {
        let mut server = BufReader::new(server);
        loop {
            let message = read_message(&mut server, true)?;
            let (kind, body) = (message[0], &message[5..]);
            let mut state = self.flowing();
            state.note(false, kind, body);
            if (kind == b'C' && body == b"COMMIT\0") || (kind == b'D' && std::mem::take(&mut state.is_slab_out)) {
                state.lose(Loss::Acknowledgement)?;
            }
            let delayed = (Instant::now() + state.delay, state.begun, message);
            drop(state);
            line.send(delayed).map_err(io::Error::other)?;
        }
    }

    fn pass_replies(&self, server: &TcpStream, client: &mut TcpStream) -> io::Result<()> {
        let ((line, due), mut client) = (sync_channel(1 << 14), BufWriter::new(client));
        thread::scope(|scope| {
            scope.spawn(|| self.read_replies(server, line));
            let mut pass = |due: Receiver<Delayed>| -> io::Result<()> {
                loop {
                    let next =
                        due.try_recv().or_else(|_| client.flush().and_then(|()| due.recv().map_err(io::Error::other)));
                    let (time, round_trip, message): Delayed = next?;
                    if Instant::now() < time {
                        client.flush()?;
                        thread::sleep(time.saturating_duration_since(Instant::now()));
                    }
                    let mut state = self.state.lock().unwrap();
                    state.round_trips = state.round_trips.max(round_trip);
                    drop(state);
                    client.write_all(&message)?;
                }
            };
            pass(due).inspect_err(|_| drop(server.shutdown(Shutdown::Both)))
        })
    }

    fn serve(self: &Arc<Self>, client: TcpStream, target: SocketAddr) -> io::Result<()> {
        let mut state = self.state.lock().unwrap();
        if state.is_down {
            return Ok(());
        }
        let server = TcpStream::connect(target)?;
        for (from, to, pass) in [
            (&client, &server, Self::pass_requests as fn(&Self, &TcpStream, &mut TcpStream) -> _),
            (&server, &client, Self::pass_replies),
        ] {
            to.set_nodelay(true)?;
            state.sockets.push(to.try_clone()?);
            let (shared, from, mut to) = (self.clone(), from.try_clone()?, to.try_clone()?);
            thread::spawn(move || {
                let _ = pass(&shared, &from, &mut to);
                let _ = to.shutdown(Shutdown::Both);
            });
        }
        Ok(())
    }
}

/// It stops when it is dropped.
pub struct Proxy {
    shared: Arc<Shared>,
    listens_at: SocketAddr,
    url: String,
}

impl Proxy {
    /// A proxy for the server of `url`, which is on loopback.
    pub fn to(url: &str) -> Self {
        Self::on(TcpListener::bind("127.0.0.1:0").unwrap(), url)
    }

    /// The same at an address of the caller's choice.
    pub fn on(listener: TcpListener, url: &str) -> Self {
        let (target, shared) = (server_of(url), Arc::<Shared>::default());
        let (listens_at, worker) = (listener.local_addr().unwrap(), shared.clone());
        thread::spawn(move || {
            let clients = listener.incoming().flatten().take_while(|_| !worker.state.lock().unwrap().is_closed);
            clients.for_each(|client| drop(worker.serve(client, target)));
        });
        Self { shared, listens_at, url: url.replace(&target.to_string(), &listens_at.to_string()) }
    }

    /// The URL that it was given, by way of the proxy.
    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn address(&self) -> StoreAddress {
        StoreAddress::parse_with(&self.url, |_| None).unwrap()
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.shared.state.lock().unwrap());
        self.shared.changed.notify_all();
    }

    /// Passes nothing on, and keeps the connections open.
    pub fn stall(&self) {
        self.change(|state| state.is_stalled = true);
    }

    /// Stalls once it has passed so many more statements on.
    pub fn stall_after(&self, statements: u64) {
        self.change(|state| state.stalls_at = Some(state.statements + statements));
    }

    /// Stalls once it has passed on a simple query with this word.
    pub fn stall_at(&self, word: &'static str) {
        self.change(|state| state.stalls_on = Some(word));
    }

    pub fn is_stalled(&self) -> bool {
        self.shared.state.lock().unwrap().is_stalled
    }

    /// Adds this to every round trip.
    pub fn delay(&self, delay: Duration) {
        self.change(|state| state.delay = delay);
    }

    /// How often a request has followed a reply, and been answered. It counts the times that one client has waited,
    /// if the delay is longer than that takes to send what it can.
    pub fn round_trips(&self) -> u64 {
        self.shared.state.lock().unwrap().round_trips
    }

    /// Its host and port.
    pub fn server(&self) -> String {
        self.listens_at.to_string()
    }

    /// Closes all connections, and each new one.
    pub fn cut(&self) {
        self.change(|state| {
            (state.is_down, state.is_stalled) = (true, false);
            state.close_sockets();
        });
    }

    /// Ends a stall or a cut.
    pub fn resume(&self) {
        self.change(|state| (state.is_down, state.is_stalled, state.stalls_at) = (false, false, None));
    }

    /// Loses the next commit. With `stays_down`, it is then as after [`Self::cut`].
    pub fn lose_commit(&self, loss: Loss, stays_down: bool) {
        self.change(|state| state.loss = Some((loss, stays_down)));
    }

    /// Whether a commit is still to be lost.
    pub fn awaits_commit(&self) -> bool {
        self.shared.state.lock().unwrap().loss.is_some()
    }

    /// The requests and then the replies that have passed since the last call.
    pub fn take_messages(&self) -> Vec<Message> {
        let mut messages = self.shared.state.lock().unwrap().messages.replace(Vec::new()).unwrap_or_default();
        messages.sort_by_key(|message| !message.is_request);
        messages
    }

    /// How many statements clients have sent.
    pub fn statements(&self) -> u64 {
        self.shared.state.lock().unwrap().statements
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.cut();
        self.change(|state| state.is_closed = true);
        // Wakes the listener.
        let _ = TcpStream::connect(self.listens_at);
    }
}
