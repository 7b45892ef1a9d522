"""Spells the `kafka_options` of librdkafka as the Java client inside Flink's connector wants them."""

from collections.abc import Mapping
from pathlib import Path

from featurectl.errors import InputError

_MODULES = "org.apache.flink.kafka.shaded.org.apache.kafka.common.security"
_SCRAM = f"{_MODULES}.scram.ScramLoginModule"
_LOGINS = {"PLAIN": f"{_MODULES}.plain.PlainLoginModule", "SCRAM-SHA-256": _SCRAM, "SCRAM-SHA-512": _SCRAM}
_PEMS = {
    "ssl.ca": ("truststore", "certificates"),
    "ssl.certificate": ("keystore", "certificate.chain"),
    "ssl.key": ("keystore", "key"),
}


def java_properties(options: Mapping[str, str]) -> dict[str, str]:
    """Certificates and keys are given inline, so the cluster needs no files."""
    properties = {"security.protocol": options.get("security.protocol", "plaintext").upper()}
    if mechanism := (options.get("sasl.mechanism") or options.get("sasl.mechanisms", "")).upper():
        properties["sasl.mechanism"] = mechanism
    if mechanism in _LOGINS:
        user, password = (_quoted(options.get(f"sasl.{name}", "")) for name in ("username", "password"))
        properties["sasl.jaas.config"] = f"{_LOGINS[mechanism]} required username={user} password={password};"
    for prefix, (store, name) in _PEMS.items():
        if text := options.get(f"{prefix}.pem") or _read(options, f"{prefix}.location"):
            properties |= {f"ssl.{store}.type": "PEM", f"ssl.{store}.{name}": text}
    if "ssl.key.password" in options:
        properties["ssl.key.password"] = options["ssl.key.password"]
    if options.get("ssl.endpoint.identification.algorithm") == "none":
        properties["ssl.endpoint.identification.algorithm"] = ""
    return properties


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("\r", "\\r") + '"'


def _read(options: Mapping[str, str], name: str) -> str:
    if options.get(name, "probe") == "probe":  # The system's own authorities.
        return ""
    try:
        return Path(options[name]).read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"`{name}` in `kafka_options` cannot be read: {error}", "name one PEM file") from None
