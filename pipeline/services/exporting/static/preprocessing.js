// Conversion of an image to the model's input: a port of stagefit's `load_pixels` and of Pillow's resampling.
// A raster is { data, width, height }, with RGBA bytes. Canvas scaling is never used, as it differs between browsers.

const CHANNEL_COUNT = 4;
const STRIP_HEIGHT = 512; // iOS limits the area of a canvas
const WEIGHT_SCALE = 2 ** 22; // Pillow's fixed-point precision
const JPEG_SCALES = [8, 4, 2, 1];
const ORIENTATION_TAG = 0x0112;
const FILTERS = {
  bilinear: { support: 1, computeWeight: (x) => Math.max(0, 1 - x) },
  bicubic: {
    support: 2,
    computeWeight: (x) => (x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? -0.5 * (((x - 5) * x + 8) * x - 4) : 0),
  },
};

/**
 * Returns the model's input as `ImageData`. `source` is a `Blob` or anything else that `createImageBitmap` accepts,
 * and `description` is the content of model.json.
 */
export async function loadPixels(source, description) {
  const { size, resize, resize_to: resizeTo, interpolation, crop = [0, 0, 1, 1] } = description;
  const [height, width] = Array.isArray(size) ? size : [size, size];
  const [scaledWidth, scaledHeight] = [width, height].map((side) => (side * resizeTo) / Math.min(width, height));
  // Decode at twice the size, so that the final filter does the anti-aliasing.
  const minRegionSide = roundHalfToEven(2 * Math.max(scaledWidth, scaledHeight));
  const minSide = Math.ceil(minRegionSide / Math.min(crop[2] - crop[0], crop[3] - crop[1]));
  const region = cropRaster(await decodeImage(source, minSide, description.bit_depth), crop);

  let raster;
  if (resize === "pad") {
    raster = resizeWithPadding(region, width, height, interpolation);
  } else {
    const keepsAspect = resize === "crop";
    const regionWidth = keepsAspect ? Math.min(region.width, (region.height * width) / height) : region.width;
    const regionHeight = keepsAspect ? Math.min(region.height, (region.width * height) / width) : region.height;
    const xRange = computeCenteredRange(region.width, (regionWidth * width) / scaledWidth);
    const yRange = computeCenteredRange(region.height, (regionHeight * height) / scaledHeight);
    raster = resizeRaster(region, width, height, interpolation, xRange, yRange);
  }
  return new ImageData(raster.data, width, height);
}

// Decoding

/** Returns the upright image over white, downscaled to no less than `minSide` pixels. */
async function decodeImage(source, minSide, bitDepth) {
  const file = source instanceof Blob ? parseFile(new Uint8Array(await source.arrayBuffer())) : {};
  if (file.mayHave16Bits && bitDepth !== 16) {
    throw new Error(`The model has bit_depth ${bitDepth}, which a browser cannot apply. Use an 8-bit PNG or JPEG.`);
  }
  const bitmap = await createImageBitmap(file.blob ?? source).catch((cause) => {
    throw new Error("This browser cannot decode the image: expected a format such as JPEG, PNG or WebP.", { cause });
  });
  let raster = readBitmap(bitmap);
  bitmap.close();
  const computeMaxFactor = () => Math.floor(Math.min(raster.width, raster.height) / minSide);
  // This approximates libjpeg's scaled decoding, which browsers do not expose.
  if (file.isJpeg) raster = reduceRaster(raster, JPEG_SCALES.find((scale) => scale <= computeMaxFactor()) ?? 1);
  return applyOrientation(reduceRaster(raster, computeMaxFactor()), file.orientation);
}

/** Returns the file's EXIF orientation, and the file without it: browsers apply it to only some formats. */
function parseFile(bytes) {
  const view = new DataView(bytes.buffer);
  const hasText = (offset, text) => [...text].every((letter, index) => bytes[offset + index] === letter.charCodeAt(0));
  const file = { isJpeg: hasText(0, "\xff\xd8"), mayHave16Bits: hasText(0, "II") || hasText(0, "MM") };
  let parts = [bytes];
  const takeOrientation = (offset) => {
    file.orientation ??= resetOrientation(new DataView(bytes.buffer, offset + (hasText(offset, "Exif\0\0") ? 6 : 0)));
  };
  try {
    if (file.isJpeg) {
      const isHeaderSegment = (offset) => bytes[offset] === 0xff && bytes[offset + 1] !== 0xda;
      for (let offset = 2; isHeaderSegment(offset); offset += 2 + view.getUint16(offset + 2)) {
        if (bytes[offset + 1] === 0xe1 && hasText(offset + 4, "Exif\0\0")) takeOrientation(offset + 4);
      }
    } else if (hasText(0, "\x89PNG")) {
      file.mayHave16Bits = bytes[24] === 16;
      for (let offset = 8; offset < bytes.length; offset += 12 + view.getUint32(offset)) {
        if (!hasText(offset + 4, "eXIf")) continue;
        takeOrientation(offset + 8);
        parts = [bytes.subarray(0, offset), bytes.subarray(offset + 12 + view.getUint32(offset))]; // its CRC is stale
      }
    } else if (hasText(8, "WEBP")) {
      for (let offset = 12; offset < bytes.length; offset += 8 + 2 * Math.ceil(view.getUint32(offset + 4, true) / 2)) {
        if (hasText(offset, "EXIF")) takeOrientation(offset + 8);
      }
    }
  } catch (error) {
    if (!(error instanceof RangeError)) throw error; // truncated metadata does not prevent decoding
  }
  return { ...file, blob: new Blob(parts) };
}

/** Sets the orientation in the TIFF structure `view` to 1, and returns its previous value. */
function resetOrientation(view) {
  const isLittleEndian = view.getUint8(0) === 0x49;
  const directoryOffset = view.getUint32(4, isLittleEndian);
  for (let index = 0; index < view.getUint16(directoryOffset, isLittleEndian); index++) {
    const entryOffset = directoryOffset + 2 + 12 * index;
    if (view.getUint16(entryOffset, isLittleEndian) !== ORIENTATION_TAG) continue;
    const bitCount = view.getUint16(entryOffset + 2, isLittleEndian) === 4 ? 32 : 16; // type 4 is LONG
    const orientation = view[`getUint${bitCount}`](entryOffset + 8, isLittleEndian);
    view[`setUint${bitCount}`](entryOffset + 8, 1, isLittleEndian);
    return orientation;
  }
}

function readBitmap(bitmap) {
  const raster = createRaster(bitmap.width, bitmap.height);
  const context = new OffscreenCanvas(bitmap.width, STRIP_HEIGHT).getContext("2d", { willReadFrequently: true });
  context.fillStyle = "white";
  for (let top = 0; top < bitmap.height; top += STRIP_HEIGHT) {
    context.fillRect(0, 0, bitmap.width, STRIP_HEIGHT);
    context.drawImage(bitmap, 0, -top);
    const strip = context.getImageData(0, 0, bitmap.width, Math.min(STRIP_HEIGHT, bitmap.height - top));
    raster.data.set(strip.data, top * bitmap.width * CHANNEL_COUNT);
  }
  return raster;
}

// Geometry

function createRaster(width, height) {
  return { data: new Uint8ClampedArray(width * height * CHANNEL_COUNT).fill(255), width, height };
}

/** Returns a raster whose pixel (x, y) is the pixel of `source` with the row-major index `getIndex(x, y)`. */
function gatherPixels(source, width, height, getIndex) {
  const raster = createRaster(width, height);
  const [input, output] = [source, raster].map(({ data }) => new Uint32Array(data.buffer));
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) output[y * width + x] = input[getIndex(x, y)];
  }
  return raster;
}

function applyOrientation(source, orientation) {
  if (!(orientation >= 2 && orientation <= 8)) return source;
  const swapsAxes = orientation >= 5;
  const reversesColumns = [2, 3, 7, 8].includes(orientation);
  const reversesRows = [3, 4, 6, 7].includes(orientation);
  const { width, height } = source;
  const getIndex = (x, y) => (reversesRows ? height - 1 - y : y) * width + (reversesColumns ? width - 1 - x : x);
  if (swapsAxes) return gatherPixels(source, height, width, (x, y) => getIndex(y, x));
  return gatherPixels(source, width, height, getIndex);
}

/** Returns `source` flipped horizontally. */
export function mirrorRaster(source) {
  return applyOrientation(source, 2);
}

function transposeRaster(source) {
  return applyOrientation(source, 5);
}

function cropRaster(source, [left, top, right, bottom]) {
  const [xStart, xStop] = computePixelRange(left, right, source.width);
  const [yStart, yStop] = computePixelRange(top, bottom, source.height);
  return gatherPixels(source, xStop - xStart, yStop - yStart, (x, y) => (yStart + y) * source.width + xStart + x);
}

function computePixelRange(startFraction, stopFraction, length) {
  const start = Math.min(roundHalfToEven(startFraction * length), length - 1);
  return [start, Math.max(roundHalfToEven(stopFraction * length), start + 1)];
}

function computeCenteredRange(length, extent) {
  // Pillow stores the box as float32.
  return [Math.max(0, length / 2 - extent / 2), Math.min(length, length / 2 + extent / 2)].map(Math.fround);
}

/** Rounds as Python's `round` does. */
function roundHalfToEven(value) {
  return value % 1 === 0.5 ? 2 * Math.round(value / 2) : Math.round(value);
}

// Resampling

/** Averages blocks of `factor` x `factor` pixels, as `Image.reduce` does. */
function reduceRaster(source, factor) {
  if (factor <= 1) return source;
  const { data, width, height } = source;
  const raster = createRaster(Math.ceil(width / factor), Math.ceil(height / factor));
  for (let top = 0, outputOffset = 0; top < height; top += factor) {
    const bottom = Math.min(top + factor, height);
    for (let left = 0; left < width; left += factor, outputOffset += CHANNEL_COUNT) {
      const right = Math.min(left + factor, width);
      const pixelCount = (bottom - top) * (right - left);
      // Pillow multiplies whole 3 x 3 and 5 x 5 blocks by a truncated reciprocal, and divides the others exactly.
      const usesReciprocal = (factor === 3 || factor === 5) && pixelCount === factor * factor;
      const reciprocal = Math.floor(2 ** 24 / pixelCount) / 2 ** 24;
      for (let channel = 0; channel < 3; channel++) {
        let sum = pixelCount >> 1;
        for (let y = top; y < bottom; y++) {
          for (let x = left; x < right; x++) sum += data[(y * width + x) * CHANNEL_COUNT + channel];
        }
        raster.data[outputOffset + channel] = Math.floor(usesReciprocal ? sum * reciprocal : sum / pixelCount);
      }
    }
  }
  return raster;
}

function resizeWithPadding(source, width, height, interpolation) {
  const scale = Math.min(width / source.width, height / source.height);
  const scaleSide = (side) => Math.max(1, roundHalfToEven(side * scale));
  const [contentWidth, contentHeight] = [source.width, source.height].map(scaleSide);
  const [xRange, yRange] = [source.width, source.height].map((length) => [0, length]);
  const content = resizeRaster(source, contentWidth, contentHeight, interpolation, xRange, yRange);
  const raster = createRaster(width, height);
  raster.data.set(raster.data.map((value, offset) => (offset % CHANNEL_COUNT === 3 ? value : 0)));
  const [left, top] = [(width - contentWidth) >> 1, (height - contentHeight) >> 1];
  const rowLength = contentWidth * CHANNEL_COUNT;
  for (let y = 0; y < contentHeight; y++) {
    const row = content.data.subarray(y * rowLength, (y + 1) * rowLength);
    raster.data.set(row, ((top + y) * width + left) * CHANNEL_COUNT);
  }
  return raster;
}

/** Resizes the box `xRange` x `yRange` of `source`, as `Image.resize` does. */
function resizeRaster(source, width, height, interpolation, xRange, yRange) {
  const xKernels = computeKernels(source.width, width, xRange, interpolation);
  const yKernels = computeKernels(source.height, height, yRange, interpolation);
  // Each pass rounds to bytes, so the order of the passes must be Pillow's.
  if (source.height - height > Math.max(0, 2 * (source.width - width))) {
    return transposeRaster(resampleRows(resampleRows(transposeRaster(source), yKernels), xKernels));
  }
  return resampleRows(resampleRows(source, xKernels), yKernels);
}

/** Returns the first input index and the fixed-point weights for each output index. */
function computeKernels(inputLength, outputLength, [rangeStart, rangeStop], interpolation) {
  const scale = Math.fround(rangeStop - rangeStart) / outputLength;
  if (interpolation === "nearest") {
    let nextCenter = rangeStart + scale / 2; // Pillow accumulates this, and its rounding error decides ties
    return Array.from({ length: outputLength }, () => {
      const start = Math.min(Math.floor(nextCenter), inputLength - 1);
      nextCenter += scale;
      return { start, weights: [WEIGHT_SCALE] };
    });
  }
  const { support, computeWeight } = FILTERS[interpolation];
  const filterScale = Math.max(scale, 1);
  return Array.from({ length: outputLength }, (_, outputIndex) => {
    const center = rangeStart + (outputIndex + 0.5) * scale;
    const start = Math.max(0, Math.trunc(center - support * filterScale + 0.5));
    const stop = Math.min(inputLength, Math.trunc(center + support * filterScale + 0.5));
    const getWeight = (_, index) => computeWeight(Math.abs(start + index - center + 0.5) / filterScale);
    const weights = Array.from({ length: stop - start }, getWeight);
    const total = weights.reduce((sum, weight) => sum + weight);
    const quantizeWeight = (weight) => Math.trunc((weight / total) * WEIGHT_SCALE + Math.sign(weight) / 2);
    return { start, weights: weights.map(quantizeWeight) };
  });
}

/** Applies `kernels` along each row. The result is transposed, so a second call resamples the columns. */
function resampleRows(source, kernels) {
  const raster = createRaster(source.height, kernels.length);
  for (let y = 0; y < source.height; y++) {
    for (let x = 0; x < kernels.length; x++) {
      const { start, weights } = kernels[x];
      for (let channel = 0; channel < 3; channel++) {
        const offset = (y * source.width + start) * CHANNEL_COUNT + channel;
        let sum = WEIGHT_SCALE / 2;
        for (let index = 0; index < weights.length; index++) {
          sum += weights[index] * source.data[offset + index * CHANNEL_COUNT];
        }
        raster.data[(x * raster.width + y) * CHANNEL_COUNT + channel] = Math.floor(sum / WEIGHT_SCALE);
      }
    }
  }
  return raster;
}
