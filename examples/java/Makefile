# Needs JDK 8, Debian's omniorb-idl, and esidl on the PATH.
OUT ?= build
JAVAC ?= $(if $(JAVA_HOME),$(JAVA_HOME)/bin/)javac

$(OUT)/Worker.class: $(wildcard *.java)
	esidl --java $(OUT)/stubs
	$(JAVAC) -encoding UTF-8 -sourcepath $(OUT)/stubs -d $(OUT) $^
