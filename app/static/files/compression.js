// The lossless compressions that maps are saved with.

export async function inflate(parts, format = "deflate") {
  const stream = new Blob(parts).stream().pipeThrough(new DecompressionStream(format));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

const [CLEAR, END, CODES] = [256, 257, 4096];

/** TIFF's LZW. A code stands for a stretch of the output so far, so the table holds only places. */
export function expandLzw(bytes, length) {
  const output = new Uint8Array(length);
  const [starts, ends] = [new Uint32Array(CODES), new Uint32Array(CODES)];
  for (let bit = 0, at = 0, next = END + 1; at < length && bit < 8 * bytes.length; ) {
    const width = Math.min(32 - Math.clz32(next), 12);
    const first = bit >> 3;
    const window = (bytes[first] << 16) | (bytes[first + 1] << 8) | bytes[first + 2];
    const code = (window >> (24 - width - (bit % 8))) & ((1 << width) - 1);
    bit += width;
    if (code === END) break;
    if (code === CLEAR) {
      next = END + 1;
      continue;
    }
    starts[next] = at;
    if (code < CLEAR) output[at++] = code;
    else for (let from = starts[code]; from < ends[code]; ) output[at++] = output[from++];
    ends[next++] = at + 1; // the new code is this stretch and the byte that will follow it
  }
  return output;
}

export function expandPackBits(bytes, length) {
  const output = new Uint8Array(length);
  for (let from = 0, at = 0; at < length && from < bytes.length; ) {
    const count = bytes[from++];
    if (count < 128) {
      output.set(bytes.subarray(from, (from += count + 1)), at);
      at += count + 1;
    } else if (count > 128) {
      output.fill(bytes[from++], at, (at += 257 - count));
    }
  }
  return output;
}
