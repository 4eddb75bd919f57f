# An image whose program starts faster wherever it runs. Put the forelink binary beside this file.
ARG BASE=debian:12
FROM $BASE
ARG PACKAGES=ffmpeg
RUN [ -z "$PACKAGES" ] || { apt-get update && apt-get install -y --no-install-recommends $PACKAGES; }

# This comes last: a later layer that changes a library makes the programs that use it miss.
# PROGRAMS names what the image starts, or is --all. With MODE="--for /machines/a.json", such
# machines get snapshots, and all others get the bindings that --portable gives.
ARG PROGRAMS=ffmpeg
ARG MODE=--portable
COPY forelink /usr/local/bin/forelink
RUN forelink prepare $MODE $PROGRAMS && forelink enable && forelink seal
