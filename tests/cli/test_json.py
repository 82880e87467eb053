"""Every command can answer a program."""

import json

import click
import pytest

from semiopen.cli import main
from semiopen.formats.wire.connection_file import read_connection_file


def commands_without_json(command, path):
    does_something = not isinstance(command, click.Group) or command.invoke_without_command
    if does_something and not any("--json" in each.opts for each in command.params):
        yield path
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands_without_json(inner, f"{path} {name}")


def test_every_command_has_json():
    assert list(commands_without_json(main, "semiopen")) == []
    lacking = click.Group(commands=[click.Group("a", [click.Command("b")]), main])
    assert list(commands_without_json(lacking, "x")) == ["x a b"]


@pytest.mark.slow
def test_servers_print_one_line_when_ready_and_no_token(site):
    license_id, license = site.issue()
    broker = site.start_broker("--json")
    assert json.loads(broker.await_log(r"(?m)^(\{.*)\n")[1]) == {"ready": True, "url": site.url}
    enclave = site.start_enclave(license, "--json")
    line = json.loads(enclave.await_log(r"(?m)^(\{.*)\n")[1])
    described = read_connection_file(line["connection_file"])
    assert line["connection_file"] == str(enclave.file)
    assert (line["addresses"], line["license_id"]) == (described.addresses, license_id)
    assert enclave.stop() == 0
    assert enclave.log.count('"ready": true') == 1
    assert described.access_token not in enclave.log
