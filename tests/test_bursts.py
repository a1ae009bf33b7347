"""A cell that prints a great many lines has its stdout buffered for a while. No result may show that."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelexec.execution.ordering import STDOUT, Sequencer

# It prints until a burst has begun, however busy the machine is, and then some more.
BURST = """
import itertools, os, sys
for count in range(200_000):
    print(count)
    if not sys.stdout.line_buffering: break
else: sys.exit("no burst began")
for count in range(count + 1, count + 1234): print(count)
"""
ROOM = {"max_stream_chars": 10**9}


def after_the_numbers(result):
    """What follows an unbroken count from 0."""
    lines = result.stdout.splitlines()
    count = next((n for n, line in enumerate(lines) if line != str(n)), len(lines))
    assert count > 1234
    assert "no burst" not in result.stderr
    return lines[count:]


@pytest.mark.parametrize(
    "ending",
    ["os.abort()", "os.kill(os.getpid(), 9)", "os._exit(3)", "import ctypes; ctypes.string_at(1)", "1 / 0", ""],
)
def test_no_line_is_lost_however_the_cell_ends(box, ending):
    assert after_the_numbers(box.run(f"{BURST}print('last é')\n{ending}", **ROOM)) == ["last é"]


@pytest.mark.parametrize(
    "writing",
    [
        "os.system('echo b')",
        "import subprocess; subprocess.run(['echo', 'b'])",
        "os.waitpid(os.posix_spawnp('echo', ['echo', 'b'], {}), 0)",
        "os.wait() if os.fork() else (print('b'), os._exit(0))",
        "sys.stdout.flush(); os.write(1, b'b\\n')",
        "sys.stdout.buffer.write(b'b\\n')",
        "import threading; thread = threading.Thread(target=print, args='b'); thread.start(); thread.join()",
        "get_ipython().system('echo b')",
    ],
)
def test_other_writers_keep_their_place(box, writing):
    result = box.run(f"{BURST}print('a')\n{writing}\nprint('c'); os.abort()", **ROOM)
    assert after_the_numbers(result) == ["a", "b", "c"]


def test_stderr_and_displays_keep_their_place(box):
    result = box.run(f"{BURST}print('a'); print('b', file=sys.stderr); print('c'); display(4); print('e')", **ROOM)
    assert result.output.endswith("\na\nb\nc\n4\ne\n")


def test_a_write_larger_than_the_buffer_keeps_its_place(box):
    result = box.run(f"{BURST}print('a'); print('x' * 300_000); print('c'); os.abort()", **ROOM)
    assert after_the_numbers(result) == ["a", "x" * 300_000, "c"]


@pytest.mark.parametrize("seed", range(4))
def test_a_kill_or_a_handler_at_any_moment_repeats_and_skips_nothing(box, seed):
    code = f"""{BURST}
import signal
def stop(*_): raise TimeoutError
signal.signal(signal.SIGALRM, stop)
write = sys.stdout.write
for _ in range(300):
    try:
        signal.setitimer(0, 0.0002)
        while True:
            count += 1
            write(f"{{count}}\\n")
    except TimeoutError: pass
print("again\\n")
signal.signal(signal.SIGALRM, signal.SIG_DFL); signal.setitimer(0, 0.0{seed}1)
for count in itertools.count(): write(f"{{count}}\\n")
"""
    stdout, _line_being_written, _ = box.run(code, **ROOM).stdout.rsplit("\n", 2)
    interrupted, killed = (list(map(int, part.split())) for part in stdout.split("again"))
    # A handler may stop a line from being written, once each time.
    assert interrupted == sorted(set(interrupted))
    assert interrupted[-1] - len(interrupted) < 300
    assert killed == list(range(len(killed)))


def test_the_end_of_a_burst_is_streamed_while_the_cell_runs(box):
    with box.session() as session:
        code = f"{BURST}sys.stdout.write('end\\n'); import time; time.sleep(30)"
        started = time.monotonic()
        result = session.run(code, on_output=lambda text: text.endswith("end\n") and session.interrupt())
        assert (result.exit_code, time.monotonic() - started < 20) == (130, True)
        assert session.run("sys.stdout.line_buffering").output == "True\n"
        assert after_the_numbers(session.run(f"{BURST}print('last'); os.abort()")) == ["last"]


@pytest.mark.parametrize(
    ("change", "rest"),
    [
        ("sys.stdout.close()", []),
        ("import io; sys.stdout = io.TextIOWrapper(sys.stdout.detach()); print('a', flush=True)", ["a"]),
        ("os.close(1)", []),
        ("os.dup2(os.open('f', os.O_WRONLY | os.O_CREAT), 1); print('a')", []),
    ],
)
def test_a_cell_can_close_or_redirect_stdout(box, change, rest):
    with box.session() as session:
        assert after_the_numbers(session.run(f"{BURST}{change}")) == rest
        assert after_the_numbers(session.run(f"import gc; gc.collect()\n{BURST}print('next')")) == ["next"]
        assert "dup2" not in change or session.download("f") == b"a\n"


def test_threads_and_a_cells_own_choice_of_buffering_end_a_burst(box):
    threads = "import threading; thread = threading.Thread(target=int); thread.start(); thread.join()"
    assert after_the_numbers(box.run(f"{BURST}{threads}; print(sys.stdout.line_buffering)", **ROOM)) == ["True"]
    choice = "sys.stdout.reconfigure(line_buffering=False); import time; time.sleep(0.1)"
    assert after_the_numbers(box.run(f"{BURST}{choice}; print(sys.stdout.line_buffering)", **ROOM)) == ["False"]


def test_the_functions_that_end_a_burst_can_still_be_sent_to_a_pool(box):
    code = "import multiprocessing, os\nwith multiprocessing.Pool(1) as pool: print(pool.map(os.system, ['exit 0']), pool.map(os.listdir, '.'))"
    assert box.run(code).output == "[0] [[]]\n"


@given(st.data())
def test_blocks_that_are_cut_short_and_sent_again_give_each_byte_once(data):
    text = data.draw(st.text(min_size=1)).encode()
    pipe, sent = b"", 0
    while data.draw(st.booleans()):
        size = data.draw(st.integers(0, len(text) - sent))
        written = data.draw(st.integers(0, size))
        pipe += b"\xffab%012d>\xffab%012d<%b" % (sent, size, text[sent : sent + written])
        sent += size if written == size and data.draw(st.booleans()) else 0
    order, step = Sequencer("ab"), data.draw(st.integers(1, 40))
    for start in range(0, len(pipe), step):
        order.add_bytes(STDOUT, pipe[start : start + step])
    order.add_unsent(sent, text[sent:])
    order.end_text()
    assert "".join(piece for _, piece in order.release(everything=True)) == text.decode()
