"""`stdin=` and `args=`, on every runtime. tests/test_scripts.py compares `script=True` with the interpreters."""

ECHO = {
    "python": "import sys; print(*sys.argv[1:], sep='|'); print(sys.stdin.readline(), end='')",
    "r": "cat(commandArgs(TRUE), sep = '|'); cat('\\n'); writeLines(readLines('stdin', 1))",
    "bash": '(IFS="|"; echo "$*"); head -1',
}
ARGUMENTS = ["-n", "two words", "$(id) 'é\"\n", ""]


def test_a_call_is_given_its_input_and_arguments_as_they_are(box, language):
    result = box.run(ECHO[language], language=language, stdin="3 ü\nrest\n", args=ARGUMENTS)
    assert (result.output, result.attachments) == ("|".join(ARGUMENTS) + "\n3 ü\n", [])


def test_in_a_session_they_last_for_one_cell(box, language):
    with box.session(language=language) as session:
        outputs = [
            session.run(ECHO[language], **given).output
            for given in ({"stdin": "a\nunread\n", "args": ["1"]}, {}, {"stdin": "b\n", "script": True})
        ]
    assert outputs == ["1\na\n", "\n", "\nb\n"]


def test_any_bytes_can_be_the_input(box):
    data = bytes(range(256)) * 9999
    assert box.run("cat /dev/stdin > copy", language="bash", stdin=data).attachments[0].data == data
