"""Creates the connection pool for an API server, with its TLS settings and its proxy."""

import ipaddress
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import getproxies

import urllib3
from kubernetes.client import Configuration
from kubernetes.client.rest import should_bypass_proxies
from kubernetes.utils.keepalive import tcp_keepalive_socket_options
lazy from urllib3.contrib.socks import SOCKSProxyManager

from kueueui.tls import create_tls_context

CONNECTION_POOL_SIZE = 64  # each watch occupies one connection


def create_pool(configuration: Configuration, proxy_url: str) -> urllib3.PoolManager:
    """`proxy_url` is the kubeconfig's proxy-url, which takes precedence over HTTPS_PROXY and NO_PROXY."""
    tls_context = create_tls_context(configuration.ssl_ca_cert, verify=configuration.verify_ssl)
    if configuration.cert_file:
        tls_context.load_cert_chain(configuration.cert_file, configuration.key_file)
    options: dict[str, Any] = {
        "ssl_context": tls_context,
        "cert_reqs": tls_context.verify_mode,
        "server_hostname": configuration.tls_server_name,
        "maxsize": CONNECTION_POOL_SIZE,
        "socket_options": tcp_keepalive_socket_options(),
    }
    proxy_url = proxy_url or _get_environment_proxy(configuration.host)
    if not proxy_url:
        return urllib3.PoolManager(**options)
    proxy = _parse_proxy_url(proxy_url)
    address = proxy.netloc.rpartition("@")[2]
    username, password = unquote(proxy.username or ""), unquote(proxy.password or "")
    if proxy.scheme.startswith("socks"):
        # kubectl lets the proxy resolve the server's name for both schemes; urllib3 does so only for socks5h.
        return SOCKSProxyManager(f"socks5h://{address}", username or None, password or None, **options)
    proxy_tls_context = create_tls_context(verify=configuration.verify_ssl) if proxy.scheme == "https" else None
    if proxy_tls_context and configuration.ssl_ca_cert:
        proxy_tls_context.load_verify_locations(configuration.ssl_ca_cert)
    basic_auth = f"{username}:{password}" if username else None
    return urllib3.ProxyManager(
        f"{proxy.scheme}://{address}",
        proxy_headers=urllib3.make_headers(proxy_basic_auth=basic_auth, proxy_basic_auth_encoding="utf-8"),
        proxy_ssl_context=proxy_tls_context,
        **options,
    )


def _get_environment_proxy(server: str) -> str:
    proxies, url = getproxies(), urlsplit(server)
    if _is_loopback(url.hostname or "") or should_bypass_proxies(server, proxies.get("no", "")):
        return ""
    return proxies.get(url.scheme, "")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _parse_proxy_url(url: str) -> SplitResult:
    # The parser's own messages can quote the password.
    error = ValueError("the proxy URL must have the form http://, https:// or socks5://[USER:PASSWORD@]HOST[:PORT]")
    try:
        proxy = urlsplit(url if "://" in url else f"http://{url}")
        if proxy.scheme in ("http", "https", "socks5", "socks5h") and proxy.hostname and proxy.port != 0:
            return proxy
    except ValueError:
        raise error from None
    raise error
