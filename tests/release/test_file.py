"""The customers' tables of holdback.toml."""

import json

import pytest

from tests.support.refusals import assert_refused

WHOLE = '[customers.acme]\ndeployment = "whole"\n'
API = '[customers.acme]\ndeployment = "api"\n'


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ("customers = []", "holds no customer's table"),
        ("[customers]", "holds no customer's table"),
        ('[[customers]]\nname = "acme"', "holds no customer's table"),
        ('[customers]\nacme = "whole"', "is not a table"),
        ('[customers." acme"]\ndeployment = "whole"', "no usable name"),
        ('[customers.acme.com]\ndeployment = "whole"', "Quote a name with a dot"),
        ("[customers.acme]", "has no deployment"),
        ('[customers.acme]\ndeployment = ["api"]', "Give one of: whole, split, hosted, api"),
        (API, "has no url"),
        (API + "url = 8081", "unusable url"),
        (API + 'url = "localhost:8081"', "not an http or https address"),
        (API + 'url = "http://127.0.0.1:1"\ncopy = "x"', "which the api deployment does not take"),
        ('[customers.acme]\ndeployment = "split"\nurl = "http://127.0.0.1:1"', "has no copy"),
        (WHOLE + 'acept = "x"', "Did you mean accept?"),
        (WHOLE + 'junit = "check.xml"', "go above the first table"),
        (WHOLE + "accept = true", "not just `by` and `until`"),
        (WHOLE + 'accept = { by = "Security" }', "not just `by` and `until`"),
        (WHOLE + 'accept = { by = " ", until = 2999-01-01 }', "names nobody"),
        (WHOLE + 'accept = { by = "Security", until = "for ever" }', "not a day"),
        (WHOLE + 'accept = { by = "Security", until = 2999 }', "not a day"),
        (WHOLE + 'accept = { by = "Security", until = 2999-01-01T00:00:00 }', "not a day"),
        (WHOLE.replace("acme", '"\u00e9"') + WHOLE.replace("acme", '"e\u0301"'), "name twice"),
        ('deployment = "whole"\n' + WHOLE, "sets deployment beside its customers"),
        (WHOLE.replace("customers", "customer"), "Did you mean customers?"),
        (WHOLE.replace("customers", "check.customers"), "has customers inside"),
        ("", "No deployment is named"),
        # Each of these would hide from the check what a customer can do.
        ("adversary_budget = 1\n" + WHOLE, "would let an open shortcut pass"),
        ('outputs = "text"\n' + WHOLE, "would take your word"),
    ],
)
def test_a_mistake_gets_one_line_before_the_model_is_opened(command, tmp_path, tables, words):
    (tmp_path / "holdback.toml").write_text(f'model = "./absent"\n{tables}\n')
    assert_refused(command("check"), words)


def test_with_a_deployment_on_the_command_line_the_customers_are_passed_over(command, tiny_folder, tmp_path):
    (tmp_path / "holdback.toml").write_text(f'model = "{tiny_folder()}"\n{WHOLE}')
    assert command("check --out run").code == 1
    assert (tmp_path / "run" / "sign-off.html").exists()
    done = command("check --deployment whole --out run --json")
    assert (done.code, json.loads(done.out)["kind"]) == (1, "check")
    assert not (tmp_path / "run" / "sign-off.html").exists()
