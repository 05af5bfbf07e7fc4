# A client. PyPI's torch brings its own CUDA libraries, so the image also serves GPU hosts.
FROM python:3.14-slim

COPY . /src
RUN pip install --no-cache-dir /src

RUN useradd --uid 10001 --create-home fedwarden && install -d -o fedwarden -m 700 /kit
USER fedwarden
WORKDIR /home/fedwarden
ENTRYPOINT ["fedwarden"]
