"""Keys for the tests of `check`, whose verdict depends on how many answers they allow."""

KEY = "0123456789abcdef"


def write_keys(folder, quota=0):
    """With a quota of 0 nobody gets an answer, so the verdict is that of the published layers."""
    path = folder / "keys.toml"
    path.write_text(f'[acme]\nkey = "{KEY}"\nquota = {quota}\n')
    return path
