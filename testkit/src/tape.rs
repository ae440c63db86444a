//! A mock store on a socket of its own. It asks the test server for each reply
//! once and then serves its recording, as it is or changed. Only the first client logs in, so
//! neither a reply nor a new connection costs the server anything. A *live* one records nothing,
//! and lets one client at a time write.

use crate::wire::{read_message, server_of};
use std::collections::HashMap;
use std::io::{self, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::thread;
use tempfile::TempDir;
use timecrypt::StoreAddress;

/// What the server answered to one statement.
#[derive(Clone, Default)]
pub struct Reply {
    pub sql: String,
    /// The cells of each row. None is NULL.
    pub rows: Vec<Vec<Vec<u8>>>,
    /// The messages before the rows, and those after.
    around: [Vec<u8>; 2],
}

impl Reply {
    fn read(server: &mut impl Read, request: &[u8]) -> io::Result<Self> {
        let sql = request[5..].split(|&byte| byte == 0).nth(1).unwrap_or_default();
        let mut reply = Self { sql: String::from_utf8_lossy(sql).into(), ..Self::default() };
        loop {
            let message = read_message(server, true)?;
            if message[0] == b'D' {
                let mut rest = &message[7..];
                let cell = || {
                    let length = u32::from_be_bytes(rest.split_off(..4)?.try_into().unwrap());
                    Some(rest.split_off(..length as usize).unwrap().to_vec())
                };
                reply.rows.push(std::iter::from_fn(cell).collect());
            } else {
                reply.around[usize::from(!reply.rows.is_empty())].extend(&message);
            }
            if message[0] == b'Z' {
                return Ok(reply);
            }
        }
    }

    /// The reply on the wire, with these rows for its own.
    pub fn with_rows(&self, rows: &[Vec<Vec<u8>>]) -> Vec<u8> {
        let mut out = self.around[0].clone();
        for row in rows {
            out.push(b'D');
            out.extend((6 + row.iter().map(|cell| 4 + cell.len() as u32).sum::<u32>()).to_be_bytes());
            out.extend((row.len() as u16).to_be_bytes());
            for cell in row {
                out.extend((cell.len() as u32).to_be_bytes());
                out.extend(cell);
            }
        }
        out.extend(&self.around[1]);
        out
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.with_rows(&self.rows)
    }
}

/// What is sent for a reply.
pub enum Served {
    Bytes(Vec<u8>),
    /// The connection is closed after them.
    LastBytes(Vec<u8>),
}

const ROLLBACK: &[u8] = b"Q\0\0\0\x0dROLLBACK\0";

type Player = Box<dyn FnMut(&Reply) -> Option<Served> + Send>;

#[derive(Default)]
struct State {
    server: Option<BufReader<TcpStream>>,
    /// What the server said once the first client had logged in.
    greeting: Vec<u8>,
    replies: HashMap<Vec<u8>, Reply>,
    player: Option<Player>,
    is_live: bool,
    is_closed: bool,
}

impl State {
    fn log_in(&mut self, client: &mut BufReader<&UnixStream>, startup: &[u8], target: SocketAddr) -> io::Result<()> {
        let mut server = BufReader::new(TcpStream::connect(target)?);
        server.get_mut().write_all(startup)?;
        loop {
            let message = read_message(&mut server, true)?;
            // Of the steps of SCRAM, 10 and 11 want an answer, and 12 ends it.
            let step = if message[0] == b'R' { message[8] } else { 0 };
            match step {
                0 => self.greeting.extend(&message),
                _ => client.get_mut().write_all(&message)?,
            }
            if matches!(step, 10 | 11) {
                server.get_mut().write_all(&read_message(client, true)?)?;
            } else if message[0] == b'Z' {
                self.server = Some(server);
                return Ok(());
            }
        }
    }

    fn roll_back(&mut self) -> io::Result<()> {
        let Some(server) = self.server.as_mut().filter(|_| self.is_live) else { return Ok(()) };
        server.get_mut().write_all(ROLLBACK).and_then(|()| Reply::read(server, ROLLBACK)).map(drop)
    }

    fn answer(&mut self, request: Vec<u8>) -> io::Result<Served> {
        let server = self.server.as_mut().unwrap();
        if self.is_live {
            server.get_mut().write_all(&request)?;
            self.replies = [(request.clone(), Reply::read(server, &request)?)].into();
        } else if !self.replies.contains_key(&request) {
            // A transaction would outlast its client, since recorded statements are not passed on.
            server.get_mut().write_all(&[&request[..], ROLLBACK].concat())?;
            self.replies.insert(request.clone(), Reply::read(server, &request)?);
            Reply::read(server, &request)?;
        }
        let reply = &self.replies[&request];
        let player = self.player.as_mut().filter(|_| !reply.rows.is_empty());
        Ok(player.and_then(|player| player(reply)).unwrap_or_else(|| Served::Bytes(reply.bytes())))
    }
}

fn serve(state: &Mutex<State>, mut socket: &UnixStream, target: SocketAddr) -> io::Result<()> {
    let mut client = BufReader::new(socket);
    let startup = read_message(&mut client, false)?;
    if startup[4..6] != [0, 3] {
        // A request to cancel.
        return Ok(());
    }
    {
        let mut state = state.lock().unwrap();
        match state.server {
            None => state.log_in(&mut client, &startup, target)?,
            Some(_) => state.roll_back()?,
        }
        socket.write_all(&state.greeting)?;
    }
    let mut request = Vec::new();
    loop {
        let message = read_message(&mut client, true)?;
        request.extend(&message);
        if message[0] == b'S' {
            let served = state.lock().unwrap().answer(std::mem::take(&mut request))?;
            match served {
                Served::Bytes(bytes) => socket.write_all(&bytes)?,
                Served::LastBytes(bytes) => return socket.write_all(&bytes),
            }
        }
    }
}

/// It stops when it is dropped.
pub struct Tape {
    state: Arc<Mutex<State>>,
    address: StoreAddress,
    /// Private to this user, since later clients need no password.
    folder: TempDir,
}

const SOCKET: &str = ".s.PGSQL.5432";

impl Tape {
    /// For the role in `url`, whose server is on loopback.
    pub fn of(url: &str) -> Self {
        let target = server_of(url);
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let folder = tempfile::Builder::new().permissions(private).tempdir().unwrap();
        let (listener, state) =
            (UnixListener::bind(folder.path().join(SOCKET)).unwrap(), Arc::<Mutex<State>>::default());
        let shared = state.clone();
        thread::spawn(move || {
            for socket in listener.incoming().flatten().take_while(|_| !shared.lock().unwrap().is_closed) {
                let state = shared.clone();
                thread::spawn(move || serve(&state, &socket, target));
            }
        });
        let address = StoreAddress::parse_with(url, |_| None).unwrap().with("port", "5432").unwrap();
        Self { state, address: address.with("host", folder.path().to_str().unwrap()).unwrap(), folder }
    }

    /// Like [`Self::of`], but every statement takes effect.
    pub fn live(url: &str) -> Self {
        let tape = Self::of(url);
        tape.state.lock().unwrap().is_live = true;
        tape
    }

    /// Ends a transaction that a client of a live tape has left behind.
    pub fn roll_back(&self) {
        self.state.lock().unwrap().roll_back().unwrap();
    }

    pub fn address(&self) -> StoreAddress {
        self.address.clone()
    }

    /// Has `player` say what to send for each reply that has rows. `None` sends the recording.
    pub fn play(&self, player: impl FnMut(&Reply) -> Option<Served> + Send + 'static) {
        self.state.lock().unwrap().player = Some(Box::new(player));
    }
}

impl Drop for Tape {
    fn drop(&mut self) {
        if let Ok(mut state) = self.state.lock() {
            state.is_closed = true;
        }
        // Wakes the listener.
        let _ = UnixStream::connect(self.folder.path().join(SOCKET));
    }
}
