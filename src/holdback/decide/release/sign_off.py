"""The one sheet that someone signs. The evidence is on the report beside it."""

from pathlib import Path

from holdback.core.files import refuse_foreign, write_text
from holdback.core.rendering import templates_of
from holdback.core.run import PAGE_MARK, REPORT_FILE
from holdback.decide.release import words
from holdback.decide.release.controls import controls_of
from holdback.decide.release.result import SIGN_OFF_FILE, ReleaseResult


def refuse_foreign_sign_off(folder: Path) -> None:
    refuse_foreign(folder / SIGN_OFF_FILE, PAGE_MARK, "a holdback page", "--out")


def write_sign_off(result: ReleaseResult, folder: Path) -> None:
    refuse_foreign_sign_off(folder)
    write_text(folder / SIGN_OFF_FILE, sign_off_page(result))


def sign_off_page(result: ReleaseResult) -> str:
    environment = templates_of("holdback.decide.release")
    accepted = [each.accept.until for each in result.customers if each.accept and each.is_accepted_leak]
    return environment.get_template("sign-off.html").render(
        result=result,
        words=words,
        controls=controls_of(result.customers),
        lapses=min(accepted, default=None),
        report_file=REPORT_FILE,
    )
