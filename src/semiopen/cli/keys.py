"""`semiopen keys`."""

from typing import Any

import click

import semiopen
from semiopen.cli import options, transfer
from semiopen.cli.output import day, json_option, note, print_facts, print_json, print_table
from semiopen.formats.files import user_path, write_public

_keys_only = click.option(
    "--keys-only", is_flag=True, help="Leave out the ledger, as when it is damaged."
)
_backup_passphrase_file = click.option(
    "--backup-passphrase-file",
    metavar="FILE",
    help="This file holds the backup's own passphrase.  [default: the key store's]",
)


def _report(as_json: bool, fields: dict[str, Any], text: str | None = None) -> None:
    if as_json:
        print_json(fields)
    elif text is not None:
        click.echo(text)


def _root_facts(store: "semiopen.KeyStore", fingerprint: str) -> dict[str, Any]:
    in_hsm = store.catalog().hsm_roots.get(fingerprint)
    return {"fingerprint": fingerprint, "hsm": in_hsm.uri if in_hsm else None}


@click.group(invoke_without_command=True, commands=[transfer.export_keys, transfer.import_keys])
@json_option
@click.pass_context
def keys(context: click.Context, as_json: bool) -> None:
    """Show, protect, back up, export, rotate and retire the vendor's keys."""
    if context.invoked_subcommand is None:
        context.invoke(show, as_json=as_json)


@keys.command("list")
@json_option
def show(as_json: bool) -> None:
    """Show every key's public facts. `semiopen keys` alone does the same."""
    store = semiopen.KeyStore()
    catalog, protected, notices = store.catalog(), store.is_protected(), store.notices()
    for notice in notices:
        note(f"Warning: {notice}")
    if as_json:
        facts = {"home": str(store.home), "protected": protected, "notices": notices}
        print_json(facts | {"hsm_roots": {}} | catalog.model_dump(mode="json"))
        return
    print_facts(
        {
            "Home": store.home,
            "Signer": catalog.signer or "none yet; `pack` or `keys create` makes one",
            "Passphrase": "yes" if protected else "no",
        }
    )
    if catalog.roots:
        click.echo()
        print_table(
            ["Key", "Fingerprint", "Dates"],
            [["root", name, f"made {day(key.created)}"] for name, key in catalog.roots.items()]
            + [
                [
                    "grant",
                    name,
                    "replaced" if name in catalog.retired else f"until {day(k.not_after)}",
                ]
                for name, k in catalog.grant_keys.items()
            ],
        )
    for name, in_hsm in catalog.hsm_roots.items():
        click.echo(f"\nRoot {name[:12]} is in an HSM, as {in_hsm.uri}")
    if catalog.seals:
        click.echo(f"\nContent keys: {len(catalog.seals)}. `semiopen list` shows their packages.")


@keys.command()
@click.option("--hsm", metavar="URI", help="Make or adopt it in the token at this pkcs11: URI.")
@options.passphrase_file
@json_option
def create(hsm: str | None, passphrase_file: str | None, as_json: bool) -> None:
    """Make a root key, unless there is one, and print its fingerprint."""
    store = semiopen.KeyStore(passphrase_file=passphrase_file)
    fingerprint, is_new = store.create(hsm=hsm)
    facts = _root_facts(store, fingerprint)
    if facts["hsm"]:
        note(f"The root key is {'now' if is_new else 'already'} in the HSM, as {facts['hsm']}")
    else:
        note("Created a new root key." if is_new else "There is a root key already.")
    _report(as_json, facts | {"created": is_new}, fingerprint)


@keys.command()
@click.argument("fingerprint", required=False)
@click.option("--hsm", metavar="URI", required=True, help="The pkcs11: URI of its new place.")
@options.passphrase_file
@json_option
def move(fingerprint: str | None, hsm: str, passphrase_file: str | None, as_json: bool) -> None:
    """Move the root key, or root FINGERPRINT, into an HSM, or say where in one it is now."""
    store = semiopen.KeyStore(passphrase_file=passphrase_file)
    fingerprint, was_moved = store.move(fingerprint, hsm=hsm)
    facts = _root_facts(store, fingerprint)
    note(f"The root key is {'now' if was_moved else 'already'} in the HSM, as {facts['hsm']}")
    _report(as_json, facts | {"moved": was_moved}, fingerprint)


@keys.command()
@click.argument("fingerprint", required=False)
@click.option("-o", "--output", metavar="FILE", help="Write it to this new file.")
@json_option
def public(fingerprint: str | None, output: str | None, as_json: bool) -> None:
    """Print the public key of the root, or of root FINGERPRINT, for customers to pin."""
    from semiopen.formats.signing import PublicKey

    pem = semiopen.KeyStore().public_key(fingerprint)
    if output is not None:
        write_public(user_path(output), pem.encode())
    facts = {"fingerprint": PublicKey.load(pem.encode(), "The root").fingerprint, "public_key": pem}
    _report(as_json, facts | {"output": output}, pem.rstrip() if output is None else None)


@keys.command()
@click.argument("fingerprint")
@options.passphrase_file
@json_option
def use(fingerprint: str, passphrase_file: str | None, as_json: bool) -> None:
    """Choose the root that signs, when a restore has brought in several."""
    store = semiopen.KeyStore(passphrase_file=passphrase_file)
    store.use(fingerprint)
    _report(as_json, {"signer": store.catalog().signer})


@keys.command()
@click.argument("fingerprint", required=False)
@options.passphrase_file
@json_option
def rotate(fingerprint: str | None, passphrase_file: str | None, as_json: bool) -> None:
    """Replace the grant key. Packages, licences and enclave images stay as they are."""
    store = semiopen.KeyStore(passphrase_file=passphrase_file)
    name = store.rotate(fingerprint)
    key = store.catalog().grant_keys[name]
    _report(as_json, {"grant_key": name, "root": key.root, "not_after": key.not_after}, name)
    note("A broker in another home uses it after the next `broker sync`, or export and import.")


@keys.command()
@click.argument("seal")
@options.passphrase_file
@options.ledger
@json_option
def retire(seal: str, passphrase_file: str | None, ledger: str | None, as_json: bool) -> None:
    """Stop releasing a seal's key, for good. SEAL is its id, or its package's folder."""
    seal_id = semiopen.Licensing(passphrase_file=passphrase_file, ledger=ledger).retire(seal)
    said = f"Retired seal {seal_id}. Running enclaves stop when their leases end."
    _report(as_json, {"seal_id": seal_id}, said)


@keys.command()
@options.passphrase_file
@click.option(
    "--new-passphrase-file", metavar="FILE", help="This file holds it.  [default: type it]"
)
@json_option
def protect(passphrase_file: str | None, new_passphrase_file: str | None, as_json: bool) -> None:
    """Set or change the key store's passphrase."""
    semiopen.KeyStore(passphrase_file=passphrase_file).protect(new_passphrase_file)
    note("The keys are under the new passphrase. Earlier backups are not.")
    note("A running broker takes new keys only once its passphrase file has it, or it restarts.")
    _report(as_json, {"protected": True})


@keys.command()
@options.passphrase_file
@json_option
def unprotect(passphrase_file: str | None, as_json: bool) -> None:
    """Remove the key store's passphrase."""
    semiopen.KeyStore(passphrase_file=passphrase_file).unprotect()
    _report(as_json, {"protected": False})


@keys.command()
@click.argument("file")
@_keys_only
@options.passphrase_file
@_backup_passphrase_file
@options.ledger
@json_option
def backup(
    file: str,
    keys_only: bool,
    passphrase_file: str | None,
    backup_passphrase_file: str | None,
    ledger: str | None,
    as_json: bool,
) -> None:
    """Copy every key, and the ledger, into a new owner-only FILE."""
    store = semiopen.KeyStore(passphrase_file=passphrase_file, ledger=ledger)
    store.backup(file, backup_passphrase_file=backup_passphrase_file, keys_only=keys_only)
    is_protected = backup_passphrase_file is not None or store.is_protected()
    if not is_protected:
        note(f"Warning: {file} has no passphrase: whoever reads it can open your packages.")
    _report(as_json, {"output": file, "protected": is_protected, "keys_only": keys_only})


@keys.command()
@click.argument("file")
@_keys_only
@options.passphrase_file
@_backup_passphrase_file
@options.ledger
@json_option
def restore(
    file: str,
    keys_only: bool,
    passphrase_file: str | None,
    backup_passphrase_file: str | None,
    ledger: str | None,
    as_json: bool,
) -> None:
    """Merge a backup FILE into the key store and the ledger. No key is dropped or replaced."""
    store = semiopen.KeyStore(passphrase_file=passphrase_file, ledger=ledger)
    added = store.restore(file, backup_passphrase_file=backup_passphrase_file, keys_only=keys_only)
    _report(as_json, {"keys_added": added}, f"Keys added: {added}")
