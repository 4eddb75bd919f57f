//! Debian's own programs do real jobs from snapshots.

use crate::support::Case;

/// `job` starts only `program` through `$LAUNCH`. Returns what it prints.
#[track_caller]
fn work(program: &str, job: &str) -> String {
    let case = Case::new();
    case.sh(&format!("forelink prepare {program}; forelink verify"));
    case.assert_hits(&format!("set -e; rm -f out*; {job}")).success()
}

#[test]
fn ffmpeg_encodes_with_threads() {
    let job = "$LAUNCH ffmpeg -v error -f lavfi -i testsrc2=duration=1:size=320x240 \
        -f lavfi -i sine=duration=1 -c:v libx264 -preset veryfast -threads 4 -c:a flac \
        -fflags +bitexact out.mkv
        cksum out.mkv
        $LAUNCH ffmpeg -v error -threads 4 -i out.mkv -an -f framecrc -";
    assert_eq!(work("ffmpeg", job).lines().filter(|line| line.starts_with("0,")).count(), 25);
}

#[test]
fn gdal_translate_resamples_and_compresses() {
    let job = r"{ printf 'ncols 64\nnrows 64\nxllcorner 0\nyllcorner 0\ncellsize 1\n'; seq 4096; } >in.asc
        $LAUNCH gdal_translate -q -a_srs EPSG:32633 -outsize 400% 400% -r cubic \
            -co COMPRESS=DEFLATE -co NUM_THREADS=2 in.asc out.tif
        cksum out.tif
        $LAUNCH gdal_translate -q -of XYZ -srcwin 9 9 4 4 out.tif /vsistdout/";
    assert_eq!(work("gdal_translate", job).lines().count(), 17);
}

#[test]
fn convert_filters_an_image_through_its_modules() {
    let job = "$LAUNCH convert logo: -resize 50% -blur 0x2 -rotate 30 -quality 90 out.jpg
        cksum out.jpg
        $LAUNCH convert out.jpg -format '%m %#' info:";
    assert!(work("convert", job).contains("JPEG "));
}

#[test]
fn clang_compiles_and_reports_errors() {
    let job = r#"printf '#include <stdio.h>\nint main() { printf("%%d", 6 * 7); }' >in.c
        $LAUNCH clang-16 -O2 -c in.c -o out.o
        cksum out.o; cc -o out out.o; ./out
        echo 'int x = y;' | $LAUNCH clang-16 -fsyntax-only -xc - 2>&1 || echo status $?"#;
    let output = work("clang-16", job);
    assert!(output.contains("\n42") && output.contains("undeclared identifier"), "{output}");
}

#[test]
fn python_loads_modules_forks_and_runs_threads() {
    let job = r#"$LAUNCH python3 -c '
import ctypes, decimal, hashlib, lzma, math, os, sqlite3, ssl, subprocess, sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
print(list(ProcessPoolExecutor(2).map(math.factorial, range(9))))
digest = lambda n: hashlib.sha256(lzma.compress(bytes(n), preset=0)).hexdigest()
print(list(ThreadPoolExecutor(4).map(digest, range(0, 99999, 9999))))
print(sqlite3.connect(":memory:").execute("select 6 * 7").fetchall(), decimal.Decimal(2).sqrt())
print(ctypes.CDLL(None).strlen(b"four"), ssl.OPENSSL_VERSION, math.sin(1e22))
print(subprocess.check_output([sys.executable, "-c", "print(1)"]))'"#;
    assert!(work("python3", job).contains("[(42,)] 1.41421356"));
}

/// They share one cache, and so the parts of the libraries that they have in common.
#[test]
fn every_relocated_word_is_the_stock_loaders() {
    let (case, programs) = (Case::new(), "clang-16 ld.lld gdalinfo gdal_translate ffmpeg gdb");
    case.compile("librelocated.so", include_str!("relocated.c"), "-Wl,-z,initfirst");
    let watched = "LD_PRELOAD=$PWD/librelocated.so LD_BIND_NOW=1";
    case.sh(&format!("{watched} forelink prepare {programs} env"));
    // These two differ between stock starts too.
    let script = format!(
        "for program in {programs}; do {watched} $LAUNCH $program; done | grep -Ev 'libc.so|liblcms2'"
    );
    assert!(case.assert_hits(&script).success().lines().count() > 400);
}
