"""`semiopen keys`."""

from pathlib import Path

import click

import semiopen
from semiopen.cli import options, transfer
from semiopen.cli.output import day, json_option, note, print_facts, print_json, print_table

_backup_passphrase_file = click.option(
    "--backup-passphrase-file",
    metavar="FILE",
    help="This file holds the backup's own passphrase.  [default: the key store's]",
)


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
    catalog, protected = store.catalog(), store.is_protected()
    if as_json:
        print_json(
            {"home": str(store.home), "protected": protected, **catalog.model_dump(mode="json")}
        )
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
    if catalog.seals:
        click.echo(f"\nContent keys: {len(catalog.seals)}. `semiopen list` shows their packages.")


@keys.command()
@options.passphrase_file
def create(passphrase_file: str | None) -> None:
    """Make a root key, unless there is one, and print its fingerprint."""
    fingerprint, is_new = semiopen.KeyStore(passphrase_file=passphrase_file).create()
    note("Created a new root key." if is_new else "There is a root key already.")
    click.echo(fingerprint)


@keys.command()
@click.argument("fingerprint", required=False)
@click.option("-o", "--output", metavar="FILE", help="Write it to this new file.")
def public(fingerprint: str | None, output: str | None) -> None:
    """Print the public key of the root, or of root FINGERPRINT, for customers to pin."""
    pem = semiopen.KeyStore().public_key(fingerprint)
    if output is None:
        click.echo(pem, nl=False)
    else:
        with Path(output).open("x") as file:
            file.write(pem)


@keys.command()
@click.argument("fingerprint")
@options.passphrase_file
def use(fingerprint: str, passphrase_file: str | None) -> None:
    """Choose the root that signs, when a restore has brought in several."""
    semiopen.KeyStore(passphrase_file=passphrase_file).use(fingerprint)


@keys.command()
@click.argument("fingerprint", required=False)
@options.passphrase_file
def rotate(fingerprint: str | None, passphrase_file: str | None) -> None:
    """Replace the grant key. Packages, licences and enclave images stay as they are."""
    click.echo(semiopen.KeyStore(passphrase_file=passphrase_file).rotate(fingerprint))
    note("A broker in another home uses it after the next `keys export` and `keys import`.")


@keys.command()
@click.argument("seal")
@options.passphrase_file
def retire(seal: str, passphrase_file: str | None) -> None:
    """Stop releasing a seal's key, for good. SEAL is its id, or its package's folder."""
    seal_id = semiopen.Licensing(passphrase_file=passphrase_file).retire(seal)
    click.echo(f"Retired seal {seal_id}. Running enclaves stop when their leases end.")


@keys.command()
@options.passphrase_file
@click.option(
    "--new-passphrase-file", metavar="FILE", help="This file holds it.  [default: type it]"
)
def protect(passphrase_file: str | None, new_passphrase_file: str | None) -> None:
    """Set or change the key store's passphrase."""
    semiopen.KeyStore(passphrase_file=passphrase_file).protect(new_passphrase_file)
    note("The keys are under the new passphrase. Earlier backups are not.")


@keys.command()
@options.passphrase_file
def unprotect(passphrase_file: str | None) -> None:
    """Remove the key store's passphrase."""
    semiopen.KeyStore(passphrase_file=passphrase_file).unprotect()


@keys.command()
@click.argument("file")
@options.passphrase_file
@_backup_passphrase_file
def backup(file: str, passphrase_file: str | None, backup_passphrase_file: str | None) -> None:
    """Copy every key, and the ledger, into a new owner-only FILE."""
    store = semiopen.KeyStore(passphrase_file=passphrase_file)
    store.backup(file, backup_passphrase_file=backup_passphrase_file)
    if backup_passphrase_file is None and not store.is_protected():
        note(f"Warning: {file} has no passphrase: whoever reads it can open your packages.")


@keys.command()
@click.argument("file")
@options.passphrase_file
@_backup_passphrase_file
def restore(file: str, passphrase_file: str | None, backup_passphrase_file: str | None) -> None:
    """Merge a backup FILE into the key store and the ledger. No key is dropped or replaced."""
    store = semiopen.KeyStore(passphrase_file=passphrase_file)
    added = store.restore(file, backup_passphrase_file=backup_passphrase_file)
    click.echo(f"Keys added: {added}")
