// Checks a log with golang.org/x/mod alone: independent FOLDER VKEY [PROOF]...
//
// It opens the checkpoint, rebuilds the tree from the entry bundles, compares every hash tile with its own, checks
// each proof's inclusion path, and prints the size.
package main

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// x/mod puts the tile's height in its path, and says "data" for "entries".
func read(tile tlog.Tile) []byte {
	path := strings.NewReplacer("tile/8/data/", "tile/entries/", "tile/8/", "tile/").Replace(tile.Path())
	return must(os.ReadFile(filepath.Join(os.Args[1], path)))
}

func open(signed []byte) (int64, tlog.Hash) {
	lines := strings.Split(must(note.Open(signed, note.VerifierList(must(note.NewVerifier(os.Args[2]))))).Text, "\n")
	return must(strconv.ParseInt(lines[1], 10, 64)), must(tlog.ParseHash(lines[2]))
}

func checkProof(text string) {
	head, checkpoint, _ := strings.Cut(text, "\n\n")
	lines := strings.Split(head, "\n")
	var extra struct{ Entry []byte }
	must(0, json.Unmarshal(must(base64.StdEncoding.DecodeString(strings.TrimPrefix(lines[1], "extra "))), &extra))
	index := must(strconv.ParseInt(strings.TrimPrefix(lines[2], "index "), 10, 64))
	var path tlog.RecordProof
	for _, line := range lines[3:] {
		path = append(path, must(tlog.ParseHash(line)))
	}
	size, root := open([]byte(checkpoint))
	must(0, tlog.CheckRecord(path, size, root, index, tlog.RecordHash(extra.Entry)))
}

func main() {
	size, root := open(must(os.ReadFile(filepath.Join(os.Args[1], "checkpoint"))))
	var stored []tlog.Hash
	hashes := tlog.HashReaderFunc(func(indexes []int64) (found []tlog.Hash, err error) {
		for _, index := range indexes {
			found = append(found, stored[index])
		}
		return
	})
	tiles := tlog.NewTiles(8, 0, size)
	count := int64(0)
	for _, tile := range tiles {
		if tile.L != 0 || (tile.W < 256 && tile.N*256+int64(tile.W) != size) {
			continue
		}
		tile.L = -1
		for bundle := read(tile); len(bundle) > 0; count++ {
			end := 2 + int(binary.BigEndian.Uint16(bundle))
			stored = append(stored, must(tlog.StoredHashes(count, bundle[2:end], hashes))...)
			bundle = bundle[end:]
		}
	}
	if count != size || must(tlog.TreeHash(size, hashes)) != root {
		log.Fatal("the entries don't give the checkpoint's root")
	}
	for _, tile := range tiles {
		if tile.W < 256 && tile.N*256+int64(tile.W) != size>>(8*tile.L) {
			continue
		}
		if !bytes.Equal(read(tile), must(tlog.ReadTileData(tile, hashes))) {
			log.Fatal(tile.Path(), " differs")
		}
	}
	for _, proof := range os.Args[3:] {
		checkProof(string(must(os.ReadFile(proof))))
	}
	fmt.Println(size)
}
