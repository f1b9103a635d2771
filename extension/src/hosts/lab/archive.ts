/** Finds the bundle in a `.nbtape` file. It comes before the tensors, which are never fetched. */

import { Unzip, UnzipInflate } from "fflate";

const MEMBER = "viewer.json";
const MAX_BYTES = 16 * 2 ** 20;
/** How much of the file is read in search of the bundle. Only the manifest comes before it. */
const MAX_FETCHED = 64 * 2 ** 20;
/** Bytes are unpacked this many at a time, so that a zip bomb cannot get far past `MAX_BYTES`. */
const PIECE = 2 ** 14;

/** An error's message continues a sentence that starts with the file's name, such as "is empty". */
export async function bundleIn(stream: ReadableStream<Uint8Array>): Promise<unknown> {
  const decoder = new TextDecoder();
  let [text, fetched, isFound, isWhole] = ["", 0, false, false];
  const zip = new Unzip((member) => {
    if (member.name !== MEMBER || isFound) return;
    isFound = true;
    member.ondata = (error, bytes, final) => {
      if (error) throw new Error(`is corrupt: ${error.message}`);
      text += decoder.decode(bytes, { stream: true });
      isWhole = final;
    };
    member.start();
  });
  zip.register(UnzipInflate);
  const reader = stream.getReader();
  try {
    while (!isWhole && fetched <= MAX_FETCHED) {
      const { done, value } = await reader.read();
      if (done) break;
      fetched += value.length;
      for (let at = 0; at < value.length && !isWhole; at += PIECE) {
        zip.push(value.subarray(at, at + PIECE));
        if (text.length > MAX_BYTES) throw new Error(`has a ${MEMBER} of more than ${MAX_BYTES} bytes`);
      }
    }
  } finally {
    void reader.cancel();
  }
  if (!fetched) throw new Error("is empty");
  if (!isWhole) throw new Error(`is truncated, or is not a tape file: no whole ${MEMBER} is in it`);
  try {
    return JSON.parse(text);
  } catch {
    throw new Error(`is corrupt: its ${MEMBER} is not JSON`);
  }
}
