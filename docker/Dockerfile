FROM python:3.11.15-slim-bookworm

# `HOPMIX_CUDA_GRAPHS` compiles kernels, so the GPU image sets this to g++.
ARG COMPILER=
# hadolint ignore=DL3008
RUN if [ -n "$COMPILER" ]; then apt-get update \
    && apt-get install -y --no-install-recommends "$COMPILER" libc6-dev \
    && rm -r /var/lib/apt/lists/*; fi

RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp hopmix

# Dependencies have a layer of their own, so that a change to the code downloads none again.
# Only torch comes from its index, which lacks the locked versions of other packages.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
WORKDIR /opt/hopmix
COPY pyproject.toml requirements.lock ./
RUN python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], *project['optional-dependencies']['video'], sep='\n')" > requirements.txt \
    && pip install --no-cache-dir --constraint requirements.lock \
        --no-deps --index-url "$TORCH_INDEX" torch \
    && pip install --no-cache-dir --constraint requirements.lock --requirement requirements.txt

RUN --mount=type=bind,target=/src,rw \
    pip install --no-cache-dir --constraint requirements.lock --no-deps /src

USER 10001:10001
EXPOSE 8000
CMD ["hopmix", "serve", "--host", "0.0.0.0"]
