# Prepares and enables an x86-64 or aarch64 glibc image. In local.conf:
#
#   IMAGE_CLASSES += "image-forelink"
#   HOSTTOOLS += "forelink"
#
# For aarch64 on an x86-64 build machine, also:
#
#   HOSTTOOLS += "forelink-aarch64 qemu-aarch64-static"

# The programs that the image starts, and absolute paths of profiles from `forelink machine`.
# Without a profile, the image gets only portable bindings.
FORELINK_PROGRAMS ??= "--all"
FORELINK_MACHINES ??= ""
do_image[file-checksums] += "${@' '.join(it + ':True' for it in d.getVar('FORELINK_MACHINES').split())}"

IMAGE_PREPROCESS_COMMAND:append:libc-glibc = " forelink_image;"

# pseudo cannot see what a static program does, and aborts when files change behind its back. So
# forelink works on a copy, and its results are unpacked into the image as root's.
forelink_image () {
	copy="${WORKDIR}/forelink-rootfs"
	PSEUDO_UNLOAD=1 rm -rf "$copy"
	PSEUDO_UNLOAD=1 cp -a "${IMAGE_ROOTFS}" "$copy"
	forelink disable --root "$copy"
	set --
	for profile in ${FORELINK_MACHINES}; do set -- "$@" --for "$profile"; done
	[ $# -gt 0 ] || set -- --portable
	forelink prepare --root "$copy" "$@" ${FORELINK_PROGRAMS}
	forelink enable --root "$copy"
	forelink seal --root "$copy"
	forelink check --root "$copy"
	# forelink's directories, the stock loader's second name, the AppArmor rule and the new link.
	PSEUDO_UNLOAD=1 find "$copy" -mindepth 1 \( -type d -name forelink -o -name forelink-stock-loader \
		-o -path '*/base.d/forelink' -o -lname '*forelink/ld-linux-*' \) -printf '%P\0' -prune |
		PSEUDO_UNLOAD=1 tar -C "$copy" -cf "$copy.tar" --null -T -
	tar -C "${IMAGE_ROOTFS}" --no-same-owner -xpf "$copy.tar"
	PSEUDO_UNLOAD=1 rm -rf "$copy"
	rm "$copy.tar"
}
