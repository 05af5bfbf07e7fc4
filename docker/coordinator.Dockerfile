# The coordinator and `init`. It leaves out everything that only clients need, torch above all.
FROM python:3.14-slim

COPY . /src
RUN python /src/docker/coordinator_requirements.py > /tmp/requirements.txt \
    && pip install --no-cache-dir --requirement /tmp/requirements.txt \
    && pip install --no-cache-dir --no-deps /src

# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home fedwarden \
    && install -d -o fedwarden -m 700 /kit /kits /kits/admin /kits/coordinator \
       /kits/a /kits/b /kits/c /kits/d /kits/e
USER fedwarden
ENTRYPOINT ["fedwarden"]
