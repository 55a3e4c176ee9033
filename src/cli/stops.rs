//! Ctrl-C, and the system's requests to end.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

static SHOULD_STOP: AtomicBool = AtomicBool::new(false);
static IS_CATCHING: AtomicBool = AtomicBool::new(false);

pub fn should_stop() -> bool {
    SHOULD_STOP.load(Ordering::Relaxed)
}

/// Does what a first Ctrl-C would.
pub fn stop() {
    SHOULD_STOP.store(true, Ordering::Relaxed);
    if !IS_CATCHING.load(Ordering::Relaxed) {
        stop_at_once();
    }
}

pub fn stop_at_once() {
    // SAFETY: it has no conditions. `exit` would run the driver's handlers, which may wait for a kernel.
    unsafe { libc::_exit(130) }
}

/// Until this is called, each of them ends the program at once. `notice` says what happens first instead.
pub fn catch_stops(notice: &'static str) {
    IS_CATCHING.store(true, Ordering::Relaxed);
    // It fails for each replica after the first, when the handler is there already.
    let _ = ctrlc::set_handler(move || {
        if SHOULD_STOP.swap(true, Ordering::Relaxed) {
            std::process::exit(130);
        }
        let _ = writeln!(io::stderr(), "\n{notice} Press Ctrl-C again to stop at once.");
    });
    #[cfg(unix)]
    catch_termination();
    #[cfg(windows)]
    catch_closing();
}

/// Windows ends the program as soon as the handler of a closing console returns, or after some seconds.
#[cfg(windows)]
fn catch_closing() {
    /// Before it come Ctrl-C and Ctrl-Break, and after it logging off and shutting down.
    const CLOSE: u32 = 2;
    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn SetConsoleCtrlHandler(handler: extern "system" fn(u32) -> i32, add: i32) -> i32;
    }
    extern "system" fn stop(event: u32) -> i32 {
        if event >= CLOSE {
            SHOULD_STOP.store(true, Ordering::Relaxed);
            std::thread::sleep(std::time::Duration::from_secs(60));
        }
        0
    }
    // SAFETY: `stop` has the signature of a handler, which runs on a thread of its own.
    unsafe { SetConsoleCtrlHandler(stop, 1) };
}

/// `ctrlc` cannot tell these from Ctrl-C, and a closing terminal sends two, of which the second must not end the save.
#[cfg(unix)]
fn catch_termination() {
    extern "C" fn stop(_: libc::c_int) {
        SHOULD_STOP.store(true, Ordering::Relaxed);
    }
    static ONCE: std::sync::Once = std::sync::Once::new();
    ONCE.call_once(|| {
        for signal in [libc::SIGTERM, libc::SIGHUP] {
            // SAFETY: the handler only stores to an atomic, which a signal handler may do.
            unsafe {
                // `nohup` has the signal ignored, and so it stays.
                if libc::signal(signal, stop as *const () as libc::sighandler_t) == libc::SIG_IGN {
                    libc::signal(signal, libc::SIG_IGN);
                }
            }
        }
    });
}

/// A write past `ulimit -f` then fails as on a full disk, and does not kill the program.
pub fn survive_size_limit() {
    #[cfg(unix)]
    // SAFETY: ignoring a signal installs no code.
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
    }
}
