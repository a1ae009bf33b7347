"""Uses the server, its client, snapshots and notebooks once each. .ci/run does so with the lowest versions allowed."""

import io
import tempfile

import docker
from PIL import Image
from support import serving

import kernelexec
from kernelexec.agents import CodeTool

with (
    tempfile.TemporaryDirectory() as folder,
    serving("--state-dir", folder, token="t") as server,
    kernelexec.connect(server.url, token="t") as box,
    box.session() as session,
):
    heard = []
    session.run("x = 6; print(x)", on_output=heard.append)
    assert "".join(heard) == "6\n"
    with box.resume(session.save(f"{folder}/snapshot")) as resumed:
        answer = CodeTool(resumed).run({"code": "import matplotlib.pyplot as plt; plt.plot([x]); print(x * 7)"})
        assert answer.texts[0].startswith("42\n") and Image.open(io.BytesIO(answer.result.images[0].data)).width > 0
        assert len(resumed.notebook()["cells"]) == 2
print(f"The lowest versions work, with docker {docker.__version__}.")
