# Run this in the repository's root: docker build -f packaging/Dockerfile -t certbot-dns-freens .
ARG CERTBOT_TAG=latest
FROM certbot/certbot:${CERTBOT_TAG}

COPY LICENSE README.md pyproject.toml setup.cfg /tmp/plugin/
COPY certbot_dns_freens /tmp/plugin/certbot_dns_freens
COPY lego_exec /tmp/plugin/lego_exec
RUN python -m pip install --no-cache-dir '/tmp/plugin[relay]' && rm -r /tmp/plugin
