"""How calls and answers travel between an interpreter and its workers or actors."""

import asyncio
import errno
import gc
import pickle
import socket
import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelexec.backends.nodes.asking import Asker, LinkError
from kernelexec.backends.nodes.channel import Channel
from kernelexec.backends.nodes.member import Member
from kernelexec.backends.nodes.node import Node
from kernelexec.backends.output_queue import OutputQueue
from kernelexec.backends.ray.actor import Mailbox
from kernelexec.errors import KernelExecError
from kernelexec.result import Chunk
from kernelexec.server.sandbox_files import FileError

SIZES = st.one_of(st.integers(0, 100), st.integers(2**16 - 50, 2**16 + 50), st.integers(2**17, 2**20))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.tuples(st.sampled_from([b"ab", "a\N{SNAKE}"]), SIZES), max_size=4), max_size=4))
def test_messages_of_any_size_come_whole_and_in_order(batches):
    async def story():
        heard = asyncio.Queue()
        near, far = socket.socketpair()
        sender = Channel(near, lambda _: None)
        Channel(far, heard.put_nowait)
        sent = []
        for batch in batches:
            for unit, size in batch:
                sent.append((len(sent), unit * (size // 2)))
                sender.send(sent[-1])
            await asyncio.sleep(0)
        assert [await heard.get() for _ in sent] == sent
        sender.close()
        assert await heard.get() is None

    asyncio.run(asyncio.wait_for(story(), 30))


def test_a_link_that_ends_fails_what_waits_and_what_follows():
    async def story():
        asker = Asker(lambda _: None)
        waiting = asyncio.create_task(asker.ask("anything"))
        await asyncio.sleep(0)
        asker.end("it broke")
        with pytest.raises(LinkError, match="it broke"):
            await waiting
        with pytest.raises(LinkError):
            await asker.ask("anything")

    asyncio.run(story())


def test_every_error_can_be_sent_to_another_process():
    def kinds_of(base):
        return [base, *(kind for child in base.__subclasses__() for kind in kinds_of(child))]

    for kind in kinds_of(KernelExecError):
        error = FileError(errno.EROFS, "/usr/x") if kind is FileError else kind("why")
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy)) == (kind, str(error))


def test_a_node_keeps_no_output_for_a_reader_that_has_gone():
    class Backend:
        async def call(self, listener):
            self.output = weakref.ref(listener)
            listener.push(Chunk("text"))
            await asyncio.sleep(60)

    class DirectLink:
        title = "It"

        async def ask(self, method, *arguments):
            return await getattr(node, method)(*arguments)

    async def story():
        heard = OutputQueue()
        calling = asyncio.create_task(Member(DirectLink()).invoke(None, "call", listener=heard))
        while not heard.take():
            await asyncio.sleep(0.01)
        calling.cancel()
        del calling
        await asyncio.sleep(0.1)
        gc.collect()
        assert backend.output() is None

    backend = Backend()
    node = Node(backend)
    asyncio.run(story())


class Sleeper:
    def __init__(self):
        self.begun = []

    async def sleep(self, seconds):
        self.begun.append(seconds)
        await asyncio.sleep(seconds)
        return seconds


def question(number, seconds):
    return number, pickle.dumps(["sleep", (seconds,)])


async def answers_of(mailbox, *questions):
    answers = await asyncio.wait_for(mailbox.exchange(list(questions)), 10)
    return {number: pickle.loads(answer) for number, answer in answers}


def test_a_slow_call_to_an_actor_holds_up_no_other_and_answers_wait_for_their_caller():
    async def story():
        mailbox = Mailbox(Sleeper())
        assert await answers_of(mailbox, question(0, 60), question(1, 0), question(2, 0.1), question(3, 0.2)) == {1: 0}
        await asyncio.sleep(0.5)
        assert await answers_of(mailbox) == {2: 0.1, 3: 0.2}

    asyncio.run(story())


def test_a_call_whose_withdrawal_has_overtaken_it_never_runs():
    async def story():
        sleeper = Sleeper()
        mailbox = Mailbox(sleeper)
        assert await answers_of(mailbox, (0, None)) == {}
        assert await answers_of(mailbox, question(0, 60), question(1, 0)) == {1: 0}
        assert sleeper.begun == [0]

    asyncio.run(story())


def test_a_call_that_an_actor_cannot_read_fails_alone():
    async def story():
        mailbox = Mailbox(Sleeper())
        answers = await answers_of(mailbox, (0, b"cno_such_module\nThing\n."), question(1, 0))
        assert "ModuleNotFoundError" in str(answers.pop(0))
        assert (answers or await answers_of(mailbox)) == {1: 0}

    asyncio.run(story())
