"""A real PKCS #11 token, from Debian's softhsm2, and OpenSC's tool to look into it."""

import subprocess

MODULE = "/usr/lib/softhsm/libsofthsm2.so"
PIN = "pïn of 8"


class SoftHsm:
    def __init__(self, folder, monkeypatch):
        self.folder, self.tokens = folder, folder / "tokens"
        self.tokens.mkdir(parents=True)
        (folder / "conf").write_text(f"directories.tokendir = {self.tokens}\n")
        monkeypatch.setenv("SOFTHSM2_CONF", str(folder / "conf"))
        self.pin_file = folder / "pin"
        self.pin_file.write_text(PIN + "\n", "utf-8")
        self.add_token("the vendor")
        self.name = "pkcs11:token=the%20vendor;object=root"
        self.query = f"?module-path={MODULE}&pin-source=file:{self.pin_file}"
        self.uri = self.name + self.query

    def add_token(self, label):
        pins = ("--pin", PIN, "--so-pin", "officer")
        run("softhsm2-util", "--init-token", "--free", "--label", label, *pins)

    def tool(self, *arguments):
        token = ("--module", MODULE, "--token-label", "the vendor", "--login", "--pin", PIN)
        return run("pkcs11-tool", *token, *arguments)

    def private_keys(self):
        return self.tool("--list-objects", "--type", "privkey").decode().split("Private Key")[1:]

    def public_key(self, label="root"):
        """As the token itself gives it, in DER."""
        listed = self.tool("--list-objects", "--type", "pubkey").decode().split("Public Key")
        (point,) = {
            each.split("EC_POINT:")[1].split()[0] for each in listed if f" {label}\n" in each
        }
        return bytes.fromhex("3059301306072a8648ce3d020106082a8648ce3d030107034200" + point[4:])

    def unplug(self):
        self.tokens.rename(self.folder / "away")
        self.tokens.mkdir()

    def plug_in(self):
        (self.folder / "away").rename(self.tokens)


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout
