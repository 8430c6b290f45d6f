"""Check on a real Ollama that a reply counts only if the server read its whole prompt.

    python -m experiments.servers model.gguf

It starts its own `ollama serve` on loopback with a short context. Ollama's debug log says which prompts were cut.
"""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from tpnll.agents import Question, open_agent
from tpnll.cli import Connection, need
from tpnll.episodes import Message, Prompting, agent_turn, step_of

CONTEXT = 1024
TEMPLATE = "{{ range .Messages }}{{ .Role }}: {{ .Content }}\n{{ end }}assistant:"
APIS: tuple[Literal["chat", "responses"], ...] = "chat", "responses"


@contextmanager
def ollama(gguf: Path, template: str = TEMPLATE) -> Iterator[tuple[str, Path]]:
    """The URL at which the model `m` is served, and the server's log."""
    with TemporaryDirectory() as folder:
        with socket.create_server(("127.0.0.1", 0)) as free:
            host = f"127.0.0.1:{free.getsockname()[1]}"
        settings = {"HOST": host, "MODELS": folder, "CONTEXT_LENGTH": str(CONTEXT), "DEBUG": "1", "NO_CLOUD": "1"}
        environment = os.environ | {f"OLLAMA_{name}": value for name, value in settings.items()} | {"HOME": folder}
        log, modelfile = Path(folder, "log"), Path(folder, "Modelfile")
        modelfile.write_text(f'FROM {gguf.resolve()}\nTEMPLATE """{template}"""')
        with log.open("w") as file, subprocess.Popen(["ollama", "serve"], env=environment, stderr=file) as server:
            try:
                while "Listening on" not in log.read_text() and server.poll() is None:
                    time.sleep(0.2)
                subprocess.run(["ollama", "create", "m", "-f", modelfile], env=environment, check=True, stderr=file)
                yield f"http://{host}/v1", log
            finally:
                server.terminate()


def prompts() -> Iterator[tuple[str, list[Message]]]:
    task, read = Message("user", "Cancel order 12."), agent_turn("read[manual]")
    for words in 500, CONTEXT + 100:
        manual = Message("user", "word " * words)
        yield f"{words} words in an early turn", [task, read, manual, agent_turn("find[order]"), Message("user", "12")]
    yield f"{CONTEXT + 100} words in the only turn", [Message("user", task.content + manual.content)]


def main(gguf: Path) -> int:
    wrong = 0
    with ollama(gguf) as (url, log):
        client = need("openai", "openai").OpenAI(base_url=url, api_key="none")
        for name, prompt in prompts():
            before = log.read_text().count("truncating input")
            client.chat.completions.create(model="m", messages=[message.plain() for message in prompt], max_tokens=1)
            was_cut = log.read_text().count("truncating input") > before
            for api in APIS:
                agent = open_agent("m", url, Prompting(max_new_tokens=16), requests=Connection(api=api))
                ((_, answer),) = agent.answer([Question(step_of(prompt, agent_turn("")))])
                print(f"{name}, {api}: Ollama cut it: {was_cut}. The reply counts: {'error' not in answer}.")
                wrong += was_cut != bool(answer.get("context_full")) or was_cut != ("error" in answer)
    return wrong


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
